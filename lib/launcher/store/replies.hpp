#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace dtrain::store {

/// One connection's unsent bytes. Long values are shared with the key space, so that sending one to a
/// thousand ranks costs no thousand copies.
class Replies {
 public:
  template <typename Integer>
  void put(Integer value) {
    put_bytes({reinterpret_cast<const char*>(&value), sizeof value});
  }
  void put_string(std::string_view text);
  /// `text` must not change while it is shared.
  void put_string(std::shared_ptr<const std::string> text);

  /// Fills `pieces` with the next bytes to send, and returns how many it used.
  size_t peek(std::span<std::string_view> pieces) const;
  void consume(size_t bytes);

  size_t size() const { return size_; }
  /// The memory held, without the shared values.
  size_t own_bytes() const { return copied_.capacity() + shared_.capacity() * sizeof(Shared); }

 private:
  struct Shared {
    size_t position;  ///< It comes after this many bytes of `copied_`.
    std::shared_ptr<const std::string> text;
  };

  void put_bytes(std::string_view bytes);

  std::string copied_;
  std::vector<Shared> shared_;
  size_t size_ = 0;
  // What has been sent.
  size_t copied_sent_ = 0;
  size_t shared_sent_ = 0;
  size_t sent_of_next_shared_ = 0;
};

}  // namespace dtrain::store
