#include "array_file.hpp"

#include <map>
#include <numeric>
#include <ranges>
#include <regex>

#include "dtrain/common/error.hpp"
#include "dtrain/engine/core/foreign_files.hpp"
#include "dtrain/engine/core/raw_tensor.hpp"

namespace dtrain::engine {
namespace {

using Path = std::filesystem::path;

Tensor array_after_header(const Path& path, const Bytes& file, size_t header, at::IntArrayRef shape,
                          at::ScalarType type) {
  const double promised = static_cast<double>(header) + size_in_bytes(shape, type);
  const auto actual = static_cast<double>(file.view.size());
  if (promised != actual) {
    throw UsageError("{} is {}: its header promises {:.0f} bytes, and it has {:.0f}", path.native(),
                     actual < promised ? "truncated" : "too long", promised, actual);
  }
  if (shape.empty() || promised == static_cast<double>(header)) {
    throw UsageError("{} holds no samples", path.native());
  }
  return tensor_over(file, header, shape, type);
}

}  // namespace

Tensor StoredArray::widened(const Tensor& part) const {
  Tensor native = part;
  if (big_endian) {
    const Tensor bytes = part.clone(at::MemoryFormat::Contiguous).view(-1).view(at::kByte);
    native = bytes.view({-1, part.element_size()}).flip(1).view(part.scalar_type()).view(part.sizes());
  }
  return native.to(native.is_floating_point() ? at::kFloat : at::kLong);
}

bool is_npy(std::string_view file) { return file.starts_with("\x93NUMPY"); }

StoredArray parse_idx(const Path& path, const Bytes& file) {
  const auto byte = [&](size_t at) { return static_cast<int64_t>(static_cast<uint8_t>(file.view[at])); };
  if (file.view.size() < 4 || !file.view.starts_with(std::string_view("\0\0\x08", 3))) {
    refuse_foreign_file(path, file.view, "save the arrays with numpy.save, and use type: numpy");
    throw UsageError("{} is not an IDX file of unsigned bytes", path.native());
  }
  const size_t header = 4 + 4 * byte(3);
  if (file.view.size() < header) throw UsageError("{} is truncated inside its header", path.native());
  std::vector<int64_t> shape;
  for (size_t at = 4; at < header; at += 4) {
    shape.push_back(byte(at) << 24 | byte(at + 1) << 16 | byte(at + 2) << 8 | byte(at + 3));
  }
  return {array_after_header(path, file, header, shape, at::kByte)};
}

StoredArray parse_npy(const Path& path, const Bytes& file) {
  static const std::map<std::string, at::ScalarType> kTypes = {
      {"b1", at::kBool},   {"u1", at::kByte},   {"i1", at::kChar},   {"i2", at::kShort},
      {"i4", at::kInt},    {"i8", at::kLong},   {"f2", at::kHalf},   {"f4", at::kFloat},
      {"f8", at::kDouble}, {"u2", at::kUInt16}, {"u4", at::kUInt32}, {"u8", at::kUInt64}};
  static const std::regex kHeader(
      R"('descr': ?'([<>|=]?)([^']*)', ?'fortran_order': ?(\w+), ?'shape': ?\(([\dL, ]*)\))");
  static const std::regex kSide(R"(\d{1,18})");
  if (!is_npy(file.view)) {
    refuse_foreign_file(path, file.view, "write each array to a file of its own with numpy.save");
  }
  const size_t end = file.view.substr(0, 4096).find('\n', 12);
  const std::string header(file.view.substr(0, end == std::string::npos ? 0 : end + 1));
  std::smatch fields;
  if (!is_npy(header) || !std::regex_search(header, fields, kHeader)) {
    throw UsageError("{} is not a plain .npy array; write one without named fields with numpy.save",
                     path.native());
  }
  const auto type = kTypes.find(fields[2]);
  if (type == kTypes.end()) {
    throw UsageError("{} has the dtype {:?}; save it as numbers, such as int64 or float32", path.native(),
                     fields.str(1) + fields.str(2));
  }
  std::vector<int64_t> shape;
  for (std::sregex_iterator side(fields[4].first, fields[4].second, kSide), none; side != none; ++side) {
    shape.push_back(std::stoll(side->str()));
  }
  const bool fortran = fields[3] == "True";
  if (fortran) std::ranges::reverse(shape);
  const Tensor values = array_after_header(path, file, header.size(), shape, type->second);
  std::vector<int64_t> backwards(shape.size());
  std::ranges::iota(backwards | std::views::reverse, 0);
  return {fortran ? values.permute(backwards) : values, fields[1] == ">" && values.element_size() > 1};
}

}  // namespace dtrain::engine
