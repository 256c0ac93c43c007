#pragma once

// PyTorch's TCPStore wire format. A request is one operation byte and its fields; a string is a 64-bit
// length and that many bytes; integers are in the host's byte order. There is no framing and no error reply.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace dtrain::store {

// The first three are the limits of PyTorch's own server.
inline constexpr size_t kMaxKeyBytes = 8192;
inline constexpr size_t kMaxValueBytes = size_t{8} << 20;
inline constexpr size_t kMaxKeysPerRequest = 131072;
inline constexpr size_t kMaxRequestBytes = size_t{128} << 20;

/// What follows kValidate.
inline constexpr uint32_t kMagic = 0x3C85F7CE;

/// With the codes of PyTorch 2.2 and later.
enum class Op : uint8_t {
  kValidate,
  kSet,
  kCompareSet,
  kGet,
  kAdd,
  kCheck,
  kWait,
  kNumKeys,
  kDelete,
  kAppend,
  kMultiGet,
  kMultiSet,
  kCancelWait,
  kPing,
  kQueuePush,
  kQueuePop,
  kQueueLength,
  kListKeys,
  kBarrier,
};

struct Request {
  Op op = Op::kValidate;
  std::vector<std::string_view> strings;  ///< Keys and values, in the order sent.
  int64_t number = 0;                     ///< ADD's delta, BARRIER's size or PING's nonce.
};

enum class Decoded {
  kRequest,
  kIncomplete,
  kInvalid,
  /// The input is a whole DELETE_KEY of PyTorch 2.0, or else the start of an APPEND of 2.1, which has the
  /// same code. More bytes settle it one way; if none come, call assume_delete().
  kAmbiguous,
};

/// Reads one connection's requests, and learns from them which release of PyTorch it is talking to.
class Decoder {
 public:
  /// `input` starts at a request. Until that is complete, call again with the same bytes and those that
  /// have arrived since: none is read twice. The request's strings point into `input`.
  Decoded decode(std::string_view input, Request& request);

  /// The length of the request just decoded, or the least that an incomplete one will have.
  size_t size() const { return size_; }

  void assume_delete() { dialect_ = Dialect::kTorch20; }

  /// Clients before 2.2 may give up a wait without cancelling it.
  bool old_client() const { return dialect_ != Dialect::kCurrent; }

 private:
  enum class Dialect { kUnknown, kCurrent, kTorch20Or21, kTorch20, kTorch21 };

  Decoded learn_dialect(std::string_view input);
  Decoded settle_code_eight(std::string_view input);
  std::optional<Op> operation(uint8_t code) const;
  Decoded read_head(std::string_view input);
  Decoded skip_strings(std::string_view input);
  Decoded need(size_t bytes);
  void extract(std::string_view input, Request& request) const;

  Dialect dialect_ = Dialect::kUnknown;
  size_t size_ = 0;
  // The request in progress.
  Op op_ = Op::kValidate;
  size_t offset_ = 0;  ///< Bytes checked so far.
  size_t string_count_ = 0;
  size_t strings_seen_ = 0;
};

}  // namespace dtrain::store
