// Data sets that are two arrays, of inputs and of targets: IDX, CIFAR and NumPy.

#include <map>
#include <regex>

#include <ATen/ops/cat.h>

#include "dtrain/engine/core/raw_tensor.hpp"
#include "readers.hpp"

namespace dtrain::engine {
namespace {

using Path = std::filesystem::path;

class Arrays : public Dataset {
 public:
  Arrays(Tensor inputs, Tensor targets) : inputs_(std::move(inputs)), targets_(std::move(targets)) {}

  int64_t size() const override { return inputs_.size(0); }
  Sample get(int64_t index) const override { return {inputs_.select(0, index), targets_.select(0, index)}; }

  std::vector<int64_t> extremes() const override {
    if (targets_.dim() != 1 || targets_.is_floating_point()) return {};
    return {targets_.argmin().item<int64_t>(), targets_.argmax().item<int64_t>()};
  }

 private:
  Tensor inputs_;
  Tensor targets_;
};

/// Identifies a file by its size and its two ends, which is all of it unless it is very large.
std::string fingerprint(std::string_view bytes) {
  constexpr size_t kEnd = size_t{32} << 20;
  const std::string size = std::to_string(bytes.size());
  const size_t tail = bytes.size() > 2 * kEnd ? bytes.size() - kEnd : std::min(bytes.size(), kEnd);
  return checksum(std::array<std::string_view, 3>{size, bytes.substr(0, kEnd), bytes.substr(tail)});
}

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

Tensor parse_idx(const Path& path, const Bytes& file) {
  const auto byte = [&](size_t at) { return static_cast<int64_t>(static_cast<uint8_t>(file.view[at])); };
  if (file.view.size() < 4 || !file.view.starts_with(std::string_view("\0\0\x08", 3))) {
    throw UsageError("{} is not an IDX file of unsigned bytes", path.native());
  }
  const size_t header = 4 + 4 * byte(3);
  if (file.view.size() < header) throw UsageError("{} is truncated inside its header", path.native());
  std::vector<int64_t> shape;
  for (size_t at = 4; at < header; at += 4) {
    shape.push_back(byte(at) << 24 | byte(at + 1) << 16 | byte(at + 2) << 8 | byte(at + 3));
  }
  return array_after_header(path, file, header, shape, at::kByte);
}

Tensor parse_npy(const Path& path, const Bytes& file) {
  static const std::map<std::string, at::ScalarType> kTypes = {
      {"|b1", at::kBool},   {"|u1", at::kByte},   {"|i1", at::kChar},   {"<i2", at::kShort},
      {"<i4", at::kInt},    {"<i8", at::kLong},   {"<f2", at::kHalf},   {"<f4", at::kFloat},
      {"<f8", at::kDouble}, {"<u2", at::kUInt16}, {"<u4", at::kUInt32}, {"<u8", at::kUInt64}};
  static const std::regex kHeader(R"('descr': '([^']*)', 'fortran_order': (\w+), 'shape': \(([\d, ]*)\))");
  static const std::regex kSide(R"(\d{1,18})");
  const size_t end = file.view.substr(0, 4096).find('\n', 12);
  const std::string header(file.view.substr(0, end == std::string::npos ? 0 : end + 1));
  std::smatch fields;
  if (!header.starts_with("\x93NUMPY") || !std::regex_search(header, fields, kHeader)) {
    throw UsageError("{} is not a plain .npy array; write it with numpy.save", path.native());
  }
  const auto type = kTypes.find(fields[1]);
  if (type == kTypes.end()) {
    throw UsageError("{} has the dtype {:?}; save it as numbers, such as int64 or float32", path.native(),
                     fields.str(1));
  }
  std::vector<int64_t> shape;
  for (std::sregex_iterator side(fields[3].first, fields[3].second, kSide), none; side != none; ++side) {
    shape.push_back(std::stoll(side->str()));
  }
  if (fields[2] != "True") return array_after_header(path, file, header.size(), shape, type->second);
  std::ranges::reverse(shape);
  std::vector<int64_t> backwards(shape.size());
  std::iota(backwards.rbegin(), backwards.rend(), 0);
  return array_after_header(path, file, header.size(), shape, type->second).permute(backwards);
}

/// Undefined, with the mistake noted, if the file is wrong.
Tensor load(const Options& options, const std::string& key, Tensor (*parse)(const Path&, const Bytes&)) {
  const Path path = options.path(key);
  if (path.empty()) return {};
  try {
    const Bytes file = map_or_unpack_file(path);
    options.identify(key, fingerprint(file.view));
    return parse(path, file);
  } catch (const Error& error) {
    options.refuse(key, error.what());
    return {};
  }
}

/// Reals become floats, and whole numbers become labels unless they are the bytes of images.
Tensor in_training_type(const Tensor& array, bool is_input) {
  if (array.scalar_type() == at::kByte && array.dim() == 4) return array;
  if (array.scalar_type() == at::kByte && is_input) return array.to(at::kFloat).div_(255);
  return array.to(array.is_floating_point() ? at::kFloat : at::kLong);
}

std::shared_ptr<Dataset> pair_arrays(const Tensor& inputs, const Tensor& targets) {
  if (inputs.size(0) != targets.size(0)) {
    throw UsageError("its files do not belong together: one holds {} samples and the other {}",
                     inputs.size(0), targets.size(0));
  }
  return std::make_shared<Arrays>(in_training_type(inputs, /*is_input=*/true),
                                  in_training_type(targets, /*is_input=*/false));
}

}  // namespace

std::shared_ptr<Dataset> read_idx(const Options& options) {
  const Tensor images = load(options, "images", parse_idx);
  const Tensor labels = load(options, "labels", parse_idx);
  if (!images.defined() || !labels.defined()) return nullptr;
  if (images.dim() < 2 || images.dim() > 4 || labels.dim() != 1) {
    throw UsageError("images holds {} and labels holds {}; are they swapped?", Tree(images).describe(),
                     Tree(labels).describe());
  }
  return pair_arrays(images.dim() == 3 ? images.unsqueeze(1) : images, labels);
}

std::shared_ptr<Dataset> read_cifar(const Options& options) {
  constexpr int64_t kPixels = 3 * 32 * 32;
  const std::string labels = options.choice("labels", "cifar10", {"cifar10", "coarse", "fine"});
  const int64_t record = kPixels + (labels == "cifar10" ? 1 : 2);
  std::vector<Tensor> parts;
  std::string fingerprints;
  for (const Path& path : options.paths("files")) {
    const Bytes file = map_or_unpack_file(path);
    if (file.view.empty() || file.view.size() % record != 0) {
      throw UsageError("{} is not whole records of {} bytes: it is truncated, or labels should be {}",
                       path.native(), record,
                       labels == "cifar10" ? "coarse or fine, for CIFAR-100" : "cifar10");
    }
    fingerprints += fingerprint(file.view);
    parts.push_back(tensor_over(file, 0, {std::ssize(file.view) / record, record}, at::kByte));
  }
  if (parts.empty()) return nullptr;
  options.identify("files", checksum(fingerprints));
  const Tensor records = parts.size() == 1 ? parts[0] : at::cat(parts);
  return pair_arrays(records.slice(1, record - kPixels).unflatten(1, {3, 32, 32}),
                     records.select(1, labels == "fine" ? 1 : 0));
}

std::shared_ptr<Dataset> read_numpy(const Options& options) {
  const bool interleaved = options.choice("layout", "NCHW", {"NCHW", "NHWC"}) == "NHWC";
  Tensor inputs = load(options, "inputs", parse_npy);
  Tensor targets = load(options, "targets", parse_npy);
  if (!inputs.defined() || !targets.defined()) return nullptr;
  if (interleaved && inputs.dim() != 4) options.refuse("layout", "the inputs do not have four dimensions");
  for (Tensor* array : {&inputs, &targets}) {
    if (array->dim() == 3 && array->scalar_type() == at::kByte && array == &inputs) {
      *array = array->unsqueeze(1);
    } else if (array->dim() == 4 && interleaved) {
      *array = array->permute({0, 3, 1, 2});
    }
  }
  return pair_arrays(inputs, targets);
}

}  // namespace dtrain::engine
