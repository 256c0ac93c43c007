#pragma once

// What the store's operations mean. No sockets here.

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "dtrain/launcher/store/codec.hpp"
#include "replies.hpp"

namespace dtrain::store {

struct WaitList;

/// What the key space knows of one connection. Call KeySpace::cancel_wait before destroying it.
struct Client {
  Replies replies;
  int64_t stored_bytes = 0;  ///< What its writes and deletes have added up to.
  size_t wait_bytes = 0;     ///< The memory that its wait holds.
  size_t missing_keys = 0;
  std::vector<std::shared_ptr<WaitList>> awaited;
};

class KeySpace {
 public:
  /// No one client may add more than half of `max_bytes`. `on_release` is told of each client whose wait
  /// another's request has just answered; it must not call back.
  KeySpace(size_t max_bytes, std::function<void(Client&)> on_release);

  /// Puts the answer in the client's replies. False if the request is refused, which ends the connection.
  bool execute(Client& client, const Request& request);

  void cancel_wait(Client& client);

  /// No client may be waiting.
  void clear();

  /// Values that are gone from the store, but that replies still hold.
  size_t lingering_bytes() const { return *lingering_bytes_; }

 private:
  struct Value;
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  template <typename Mapped>
  using Map = std::unordered_map<std::string, Mapped, Hash, std::equal_to<>>;
  using Strings = std::span<const std::string_view>;

  bool charge(Client& client, int64_t bytes);
  /// Call it with the store's last reference to a value.
  void retire(const std::shared_ptr<Value>& value);
  bool put(Client& client, std::string_view key, std::string_view text);
  std::optional<int64_t> increase(Client& client, std::string_view key, int64_t delta);
  bool present(std::string_view key) const;
  void reply_with_value(Client& client, std::string_view key) const;

  bool set(Client& client, Strings pairs);
  bool compare_set(Client& client, std::string_view key, std::string_view expected, std::string_view text);
  bool add(Client& client, std::string_view key, int64_t delta);
  bool append(Client& client, std::string_view key, std::string_view text);
  bool barrier(Client& client, std::string_view key, int64_t size);
  void erase(Client& client, std::string_view key);
  bool push(Client& client, std::string_view key, std::string_view text);
  void pop(Client& client, std::string_view key);
  void wait(Client& client, Strings keys);

  WaitList& add_waiter(Client& client, std::string_view key);
  bool key_arrived(Client& client);
  void wake_all(std::string_view key);
  void wake_one(std::string_view key);

  size_t max_bytes_;
  std::function<void(Client&)> on_release_;
  int64_t stored_bytes_ = 0;
  std::shared_ptr<size_t> lingering_bytes_ = std::make_shared<size_t>(0);
  Map<std::shared_ptr<Value>> values_;
  Map<std::list<std::string>> queues_;  ///< None is empty.
  Map<std::shared_ptr<WaitList>> waits_;
};

}  // namespace dtrain::store
