// TFRecords of TensorFlow's Event message. The few fields needed are encoded here, because linking a second
// protobuf runtime would clash with LibTorch's.

#include "tensorboard.hpp"

#include <bit>

#include <boost/crc.hpp>
#include <fmt/format.h>

#include "dtrain/common/clock.hpp"

namespace dtrain::engine::tensorboard {
namespace {

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

template <typename Number>
std::string little_endian(Number number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

std::string field(int number, WireType type, const std::string& bytes) {
  return varint(number << 3 | type) + (type == kDelimited ? varint(bytes.size()) : "") + bytes;
}

std::string with_crc(const std::string& bytes) {
  boost::crc_optimal<32, 0x1edc6f41, 0xffffffff, 0xffffffff, true, true> castagnoli;
  castagnoli.process_bytes(bytes.data(), bytes.size());
  return bytes + little_endian<uint32_t>(std::rotr<uint32_t>(castagnoli.checksum(), 15) + 0xa282ead8);
}

std::string record(int64_t step, const std::string& body) {
  const std::string event = field(/*wall_time*/ 1, kFixed64, little_endian(wall_seconds())) +
                            field(/*step*/ 2, kVarint, varint(step)) + body;
  return with_crc(little_endian<uint64_t>(event.size())) + with_crc(event);
}

std::string scalar(const std::string& tag, double value) {
  return field(/*value*/ 1, kDelimited,
               field(/*tag*/ 1, kDelimited, tag) +
                   field(/*simple_value*/ 2, kFixed32, little_endian(static_cast<float>(value))));
}

}  // namespace

std::string file_name() { return fmt::format("events.out.tfevents.{:.6f}.dtrain", wall_seconds()); }

std::string opening(int64_t first_step) {
  const std::string started = field(/*status*/ 1, kVarint, varint(/*START*/ 1));
  return record(0, field(/*file_version*/ 3, kDelimited, "brain.Event:2")) +
         record(first_step, field(/*session_log*/ 7, kDelimited, started));
}

std::string event(const Row& row) {
  std::string values = row.eval ? "" : scalar("train/loss", row.loss) + scalar("train/lr", row.lr);
  for (const auto& [name, value] : row.eval.value_or(Evaluation()).metrics) {
    values += scalar("eval/" + name, value);
  }
  if (row.scale) values += scalar("train/scale", *row.scale);
  return record(row.step, field(/*summary*/ 5, kDelimited, values));
}

}  // namespace dtrain::engine::tensorboard
