#include "replies.hpp"

#include <algorithm>
#include <cstdint>

namespace dtrain::store {
namespace {

constexpr size_t kLongestCopiedValue = 1024;
constexpr size_t kKeptCapacity = 4096;

}  // namespace

void Replies::put_bytes(std::string_view bytes) {
  copied_ += bytes;
  size_ += bytes.size();
}

void Replies::put_string(std::string_view text) {
  put<uint64_t>(text.size());
  put_bytes(text);
}

void Replies::put_string(std::shared_ptr<const std::string> text) {
  if (text->size() <= kLongestCopiedValue) {
    put_string(*text);
    return;
  }
  put<uint64_t>(text->size());
  size_ += text->size();
  shared_.push_back({copied_.size(), std::move(text)});
}

size_t Replies::peek(std::span<std::string_view> pieces) const {
  size_t used = 0;
  const auto add = [&](std::string_view piece) {
    if (!piece.empty() && used < pieces.size()) pieces[used++] = piece;
  };
  size_t position = copied_sent_;
  for (size_t next = shared_sent_; next < shared_.size() && used < pieces.size(); ++next) {
    add(std::string_view(copied_).substr(position, shared_[next].position - position));
    add(std::string_view(*shared_[next].text).substr(next == shared_sent_ ? sent_of_next_shared_ : 0));
    position = shared_[next].position;
  }
  add(std::string_view(copied_).substr(position));
  return used;
}

void Replies::consume(size_t bytes) {
  size_ -= bytes;
  if (size_ == 0) {
    if (copied_.capacity() > kKeptCapacity) std::string().swap(copied_);
    copied_.clear();
    shared_ = std::vector<Shared>();
    copied_sent_ = shared_sent_ = sent_of_next_shared_ = 0;
    return;
  }
  const auto advance = [&bytes](size_t& position, size_t end) {
    const size_t step = std::min(bytes, end - position);
    position += step;
    bytes -= step;
  };
  for (; shared_sent_ < shared_.size(); ++shared_sent_, sent_of_next_shared_ = 0) {
    Shared& next = shared_[shared_sent_];
    advance(copied_sent_, next.position);
    advance(sent_of_next_shared_, next.text->size());
    if (sent_of_next_shared_ < next.text->size()) return;
    next.text.reset();
  }
  advance(copied_sent_, copied_.size());
}

}  // namespace dtrain::store
