#include "key_space.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <utility>

namespace dtrain::store {

struct WaitList {
  std::string key;
  std::vector<Client*> clients;  ///< In order of arrival.
  int64_t barrier_size = 0;      ///< 0 unless a client waits in a barrier.
};

struct KeySpace::Value {
  explicit Value(std::string_view bytes) : text(bytes) {}
  ~Value() {
    if (lingering_bytes) *lingering_bytes -= text.size();
  }
  std::string text;
  std::shared_ptr<size_t> lingering_bytes;  ///< Set once only replies hold the value.
};

namespace {

constexpr uint8_t kAllPresent = 0;
constexpr uint8_t kSomeMissing = 1;
constexpr uint8_t kWaitOver = 0;
constexpr uint8_t kWaitCancelled = 1;

/// About what the containers spend on an entry, so that empty ones count too.
int64_t cost(std::string_view key, std::string_view text) { return 192 + std::ssize(key) + std::ssize(text); }

/// As std::stoll reads it, which is what PyTorch's server calls.
std::optional<int64_t> leading_integer(const std::string& text) {
  char* end = nullptr;
  errno = 0;
  const int64_t value = std::strtoll(text.c_str(), &end, 10);
  if (end == text.c_str() || errno == ERANGE) return std::nullopt;
  return value;
}

void end_wait(Client& client) {
  client.awaited = decltype(client.awaited)();
  client.missing_keys = client.wait_bytes = 0;
}

}  // namespace

KeySpace::KeySpace(size_t max_bytes, std::function<void(Client&)> on_release)
    : max_bytes_(max_bytes), on_release_(std::move(on_release)) {}

bool KeySpace::execute(Client& client, const Request& request) {
  const Strings strings = request.strings;
  Replies& replies = client.replies;
  switch (request.op) {
    case Op::kSet:
    case Op::kMultiSet:
      return set(client, strings);
    case Op::kCompareSet:
      return compare_set(client, strings[0], strings[1], strings[2]);
    case Op::kAdd:
      return add(client, strings[0], request.number);
    case Op::kAppend:
      return append(client, strings[0], strings[1]);
    case Op::kBarrier:
      return barrier(client, strings[0], request.number);
    case Op::kQueuePush:
      return push(client, strings[0], strings[1]);
    case Op::kQueuePop:
      pop(client, strings[0]);
      break;
    case Op::kQueueLength: {
      const auto queue = queues_.find(strings[0]);
      replies.put<uint64_t>(queue == queues_.end() ? 0 : queue->second.size());
      break;
    }
    case Op::kGet:
    case Op::kMultiGet:
      for (const std::string_view key : strings) reply_with_value(client, key);
      break;
    case Op::kCheck:
      replies.put(std::ranges::all_of(strings, [&](auto key) { return present(key); }) ? kAllPresent
                                                                                       : kSomeMissing);
      break;
    case Op::kWait:
      wait(client, strings);
      break;
    case Op::kCancelWait:
      cancel_wait(client);
      replies.put(kWaitCancelled);
      break;
    case Op::kDelete:
      erase(client, strings[0]);
      break;
    case Op::kNumKeys:
      replies.put<uint64_t>(values_.size());
      break;
    case Op::kListKeys:
      replies.put<uint64_t>(values_.size());
      for (const auto& [key, value] : values_) replies.put_string(key);
      break;
    case Op::kPing:
      replies.put(static_cast<uint32_t>(request.number));
      break;
    case Op::kValidate:
      break;
  }
  return true;
}

void KeySpace::clear() {
  values_ = decltype(values_)();
  queues_ = decltype(queues_)();
  stored_bytes_ = 0;
}

bool KeySpace::charge(Client& client, int64_t bytes) {
  const auto limit = static_cast<int64_t>(max_bytes_);
  if (bytes > 0 && (stored_bytes_ + bytes > limit || client.stored_bytes + bytes > limit / 2)) return false;
  stored_bytes_ += bytes;
  // A client that only produces, for others to consume, never holds more than the store does.
  client.stored_bytes = std::min(client.stored_bytes + bytes, stored_bytes_);
  return true;
}

void KeySpace::retire(const std::shared_ptr<Value>& value) {
  if (value.use_count() == 1) return;
  *lingering_bytes_ += value->text.size();
  value->lingering_bytes = lingering_bytes_;
}

bool KeySpace::put(Client& client, std::string_view key, std::string_view text) {
  const auto found = values_.find(key);
  if (found == values_.end()) {
    if (!charge(client, cost(key, text))) return false;
    values_.emplace(key, std::make_shared<Value>(text));
    return true;
  }
  std::shared_ptr<Value>& value = found->second;
  if (!charge(client, std::ssize(text) - std::ssize(value->text))) return false;
  if (value.use_count() == 1 && text.size() >= value->text.size()) {
    value->text = text;
  } else {
    retire(std::exchange(value, std::make_shared<Value>(text)));
  }
  return true;
}

std::optional<int64_t> KeySpace::increase(Client& client, std::string_view key, int64_t delta) {
  const auto found = values_.find(key);
  const std::optional<int64_t> before = found == values_.end() ? 0 : leading_integer(found->second->text);
  if (!before) return std::nullopt;
  const auto sum = static_cast<int64_t>(static_cast<uint64_t>(*before) + static_cast<uint64_t>(delta));
  if (!put(client, key, std::to_string(sum))) return std::nullopt;
  return sum;
}

bool KeySpace::present(std::string_view key) const { return values_.contains(key) || queues_.contains(key); }

void KeySpace::reply_with_value(Client& client, std::string_view key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) {
    client.replies.put_string("");
  } else {
    client.replies.put_string(std::shared_ptr<const std::string>(found->second, &found->second->text));
  }
}

bool KeySpace::set(Client& client, Strings pairs) {
  for (size_t index = 0; index < pairs.size(); index += 2) {
    if (!put(client, pairs[index], pairs[index + 1])) return false;
    wake_all(pairs[index]);
  }
  return true;
}

bool KeySpace::compare_set(Client& client, std::string_view key, std::string_view expected,
                           std::string_view text) {
  const auto found = values_.find(key);
  if (found == values_.end() && !expected.empty()) {
    client.replies.put_string(expected);
    return true;
  }
  if (found == values_.end() || found->second->text == expected) {
    if (!put(client, key, text)) return false;
    wake_all(key);
  }
  reply_with_value(client, key);
  return true;
}

bool KeySpace::add(Client& client, std::string_view key, int64_t delta) {
  const std::optional<int64_t> sum = increase(client, key, delta);
  if (!sum) return false;
  client.replies.put(*sum);
  // Reading a barrier's count with ADD must not release it.
  const auto list = waits_.find(key);
  if (list != waits_.end() && (list->second->barrier_size == 0 || *sum >= list->second->barrier_size)) {
    wake_all(key);
  }
  return true;
}

bool KeySpace::append(Client& client, std::string_view key, std::string_view text) {
  if (!values_.contains(key) && !put(client, key, "")) return false;
  if (!charge(client, std::ssize(text))) return false;
  std::shared_ptr<Value>& value = values_.find(key)->second;
  if (value.use_count() > 1) retire(std::exchange(value, std::make_shared<Value>(value->text)));
  value->text += text;
  wake_all(key);
  return true;
}

bool KeySpace::barrier(Client& client, std::string_view key, int64_t size) {
  cancel_wait(client);
  const std::optional<int64_t> arrived = increase(client, key, 1);
  if (!arrived) return false;
  if (*arrived < size) {
    add_waiter(client, key).barrier_size = size;
  } else {
    client.replies.put(kWaitOver);
    wake_all(key);
  }
  return true;
}

void KeySpace::erase(Client& client, std::string_view key) {
  const auto found = values_.find(key);
  client.replies.put<int64_t>(found == values_.end() ? 0 : 1);
  if (found == values_.end()) return;
  charge(client, -cost(key, found->second->text));
  retire(found->second);
  values_.erase(found);
}

bool KeySpace::push(Client& client, std::string_view key, std::string_view text) {
  if (!charge(client, cost(key, text))) return false;
  queues_[std::string(key)].emplace_back(text);
  wake_one(key);
  return true;
}

void KeySpace::pop(Client& client, std::string_view key) {
  const auto found = queues_.find(key);
  client.replies.put<uint64_t>(found == queues_.end() ? 0 : found->second.size());
  if (found == queues_.end()) return;
  std::list<std::string>& queue = found->second;
  client.replies.put_string(queue.front());
  charge(client, -cost(key, queue.front()));
  queue.pop_front();
  if (queue.empty()) queues_.erase(found);
}

void KeySpace::wait(Client& client, Strings keys) {
  cancel_wait(client);
  for (const std::string_view key : keys) {
    if (!present(key)) add_waiter(client, key);
  }
  if (client.missing_keys == 0) client.replies.put(kWaitOver);
}

WaitList& KeySpace::add_waiter(Client& client, std::string_view key) {
  auto found = waits_.find(key);
  if (found == waits_.end()) {
    found = waits_.emplace(key, std::make_shared<WaitList>(WaitList{.key = std::string(key)})).first;
    client.wait_bytes += cost(key, key);
  }
  WaitList& list = *found->second;
  if (list.clients.empty() || list.clients.back() != &client) {
    list.clients.push_back(&client);
    client.awaited.push_back(found->second);
    client.wait_bytes += 32;
    ++client.missing_keys;
  }
  return list;
}

void KeySpace::cancel_wait(Client& client) {
  for (const std::shared_ptr<WaitList>& list : client.awaited) {
    const auto place = std::ranges::find(list->clients, &client);
    if (place == list->clients.end()) continue;
    list->clients.erase(place);
    if (list->clients.empty()) waits_.erase(list->key);
  }
  end_wait(client);
}

/// Returns whether that was the last key that the client waited for.
bool KeySpace::key_arrived(Client& client) {
  if (--client.missing_keys > 0) return false;
  end_wait(client);
  client.replies.put(kWaitOver);
  on_release_(client);
  return true;
}

void KeySpace::wake_all(std::string_view key) {
  const auto found = waits_.find(key);
  if (found == waits_.end()) return;
  const std::vector<Client*> clients = std::exchange(found->second->clients, {});
  waits_.erase(found);
  for (Client* client : clients) key_arrived(*client);
}

void KeySpace::wake_one(std::string_view key) {
  const auto found = waits_.find(key);
  if (found == waits_.end()) return;
  std::vector<Client*>& clients = found->second->clients;
  auto told = clients.begin();
  for (bool released = false; told != clients.end() && !released; ++told) released = key_arrived(**told);
  clients.erase(clients.begin(), told);
  if (clients.empty()) waits_.erase(found);
}

}  // namespace dtrain::store
