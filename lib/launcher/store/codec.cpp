#include "dtrain/launcher/store/codec.hpp"

#include <cstring>

namespace dtrain::store {
namespace {

constexpr size_t kLengthBytes = sizeof(uint64_t);

/// What follows an operation byte: a group of one key and some values, then a number.
struct Layout {
  size_t group = 0;      ///< Strings in the group.
  bool counted = false;  ///< A count comes first, and the group repeats that often.
  size_t number_bytes = 0;
};

constexpr Layout layout_of(Op op) {
  switch (op) {
    case Op::kValidate:
    case Op::kPing:
      return {.number_bytes = 4};
    case Op::kGet:
    case Op::kDelete:
    case Op::kQueuePop:
    case Op::kQueueLength:
      return {.group = 1};
    case Op::kSet:
    case Op::kAppend:
    case Op::kQueuePush:
      return {.group = 2};
    case Op::kCompareSet:
      return {.group = 3};
    case Op::kAdd:
    case Op::kBarrier:
      return {.group = 1, .number_bytes = 8};
    case Op::kCheck:
    case Op::kWait:
    case Op::kMultiGet:
      return {.group = 1, .counted = true};
    case Op::kMultiSet:
      return {.group = 2, .counted = true};
    case Op::kNumKeys:
    case Op::kCancelWait:
    case Op::kListKeys:
      break;
  }
  return {};
}

constexpr size_t head_bytes(const Layout& layout) { return 1 + (layout.counted ? kLengthBytes : 0); }

template <typename Integer>
Integer load(std::string_view input, size_t offset) {
  Integer value;
  std::memcpy(&value, &input[offset], sizeof value);
  return value;
}

}  // namespace

Decoded Decoder::decode(std::string_view input, Request& request) {
  if (offset_ == 0) {
    if (const Decoded head = read_head(input); head != Decoded::kRequest) return head;
  }
  if (const Decoded strings = skip_strings(input); strings != Decoded::kRequest) return strings;
  size_ = offset_ + layout_of(op_).number_bytes;
  if (input.size() < size_) return Decoded::kIncomplete;
  extract(input, request);
  offset_ = 0;
  if (op_ == Op::kValidate) dialect_ = Dialect::kCurrent;
  return Decoded::kRequest;
}

Decoded Decoder::need(size_t bytes) {
  size_ = bytes;
  return bytes > kMaxRequestBytes ? Decoded::kInvalid : Decoded::kIncomplete;
}

// Code 0 is the handshake today and SET in the old tables, where the magic would be a key's length.
Decoded Decoder::learn_dialect(std::string_view input) {
  if (input[0] == 0) {
    if (input.size() < 1 + sizeof kMagic) return need(1 + sizeof kMagic);
    if (load<uint32_t>(input, 1) == kMagic) return Decoded::kRequest;
    if (load<uint32_t>(input, 1) > kMaxKeyBytes) return Decoded::kInvalid;
  }
  dialect_ = Dialect::kTorch20Or21;
  return Decoded::kRequest;
}

// A client that deletes waits for the answer, so any byte after the key belongs to an APPEND.
Decoded Decoder::settle_code_eight(std::string_view input) {
  if (input.size() < 1 + kLengthBytes) return need(1 + kLengthBytes);
  const auto key_bytes = load<uint64_t>(input, 1);
  if (key_bytes > kMaxKeyBytes) return Decoded::kInvalid;
  size_ = 1 + kLengthBytes + key_bytes;
  if (input.size() < size_) return Decoded::kIncomplete;
  if (input.size() == size_) return Decoded::kAmbiguous;
  dialect_ = Dialect::kTorch21;
  return Decoded::kRequest;
}

std::optional<Op> Decoder::operation(uint8_t code) const {
  switch (dialect_) {
    case Dialect::kUnknown:
      return Op::kValidate;
    case Dialect::kCurrent:
      if (code == 0 || code > static_cast<uint8_t>(Op::kBarrier)) return std::nullopt;
      return static_cast<Op>(code);
    case Dialect::kTorch20:
      // Its code 7, WATCH_KEY, cannot be reached from Python.
      if (code == 8) return Op::kDelete;
      if (code >= 7) return std::nullopt;
      break;
    case Dialect::kTorch20Or21:
    case Dialect::kTorch21:
      if (code >= static_cast<uint8_t>(Op::kCancelWait)) return std::nullopt;
      break;
  }
  return static_cast<Op>(code + 1);
}

Decoded Decoder::read_head(std::string_view input) {
  if (input.empty()) return need(1);
  if (dialect_ == Dialect::kUnknown) {
    if (const Decoded known = learn_dialect(input); known != Decoded::kRequest) return known;
  }
  if (dialect_ == Dialect::kTorch20Or21 && input[0] == 8) {
    if (const Decoded known = settle_code_eight(input); known != Decoded::kRequest) return known;
  }
  const std::optional<Op> op = operation(static_cast<uint8_t>(input[0]));
  if (!op) return Decoded::kInvalid;
  const Layout layout = layout_of(*op);
  if (input.size() < head_bytes(layout)) return need(head_bytes(layout));
  const uint64_t groups = layout.counted ? load<uint64_t>(input, 1) : 1;
  if (groups > kMaxKeysPerRequest) return Decoded::kInvalid;
  op_ = *op;
  offset_ = head_bytes(layout);
  string_count_ = groups * layout.group;
  strings_seen_ = 0;
  return Decoded::kRequest;
}

Decoded Decoder::skip_strings(std::string_view input) {
  const size_t group = layout_of(op_).group;
  for (; strings_seen_ < string_count_; ++strings_seen_) {
    if (input.size() < offset_ + kLengthBytes) return need(offset_ + kLengthBytes);
    const auto length = load<uint64_t>(input, offset_);
    const bool is_key = group <= 1 || strings_seen_ % group == 0;
    if (length > (is_key ? kMaxKeyBytes : kMaxValueBytes)) return Decoded::kInvalid;
    const size_t end = offset_ + kLengthBytes + length;
    if (input.size() < end || end > kMaxRequestBytes) return need(end);
    offset_ = end;
  }
  return Decoded::kRequest;
}

void Decoder::extract(std::string_view input, Request& request) const {
  const Layout layout = layout_of(op_);
  request.op = op_;
  request.strings.clear();
  size_t offset = head_bytes(layout);
  while (offset < offset_) {
    request.strings.push_back(input.substr(offset + kLengthBytes, load<uint64_t>(input, offset)));
    offset += kLengthBytes + request.strings.back().size();
  }
  request.number = 0;
  std::memcpy(&request.number, input.substr(offset).data(), layout.number_bytes);
}

}  // namespace dtrain::store
