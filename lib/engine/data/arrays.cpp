// Data sets that are two arrays, of inputs and of targets: IDX, CIFAR and NumPy.

#include <ATen/ops/cat.h>
#include <ATen/ops/scalar_tensor.h>

#include "array_file.hpp"
#include "data_file.hpp"
#include "dtrain/engine/core/foreign_files.hpp"
#include "dtrain/engine/core/pickle.hpp"
#include "dtrain/engine/core/raw_tensor.hpp"
#include "dtrain/engine/data/inputs.hpp"
#include "readers.hpp"

namespace dtrain::engine {
namespace {

using Path = std::filesystem::path;

constexpr int64_t kCifarPixels = 3 * 32 * 32;

/// The inputs or the targets. A large array stays in its file, and each sample is converted as it is read.
class Column {
 public:
  /// What bytes stand for.
  enum class Meaning { kWholeNumbers, kReals, kFractions };

  Column(StoredArray array, Meaning bytes) : array_(std::move(array)), bytes_(bytes) {
    constexpr int64_t kConvertedAtOnce = int64_t{1} << 22;  // In elements.
    if (array_.values.dim() == 1 || array_.values.numel() <= kConvertedAtOnce) {
      converted_ = convert(array_.values);
    }
  }

  const StoredArray& array() const { return array_; }
  int64_t size() const { return array_.values.size(0); }
  bool holds_bytes() const { return array_.values.scalar_type() == at::kByte; }
  const Tensor& converted() const { return converted_; }

  Tensor get(int64_t index) const {
    return converted_.defined() ? converted_.select(0, index) : convert(array_.values.select(0, index));
  }

  std::string_view describe_bytes() const {
    if (bytes_ == Meaning::kFractions) return "divided by 255";
    return bytes_ == Meaning::kReals ? "kept as they are" : "kept as whole numbers";
  }

 private:
  Tensor convert(const Tensor& part) const {
    if (!holds_bytes() || bytes_ == Meaning::kWholeNumbers) return array_.widened(part);
    if (bytes_ == Meaning::kReals) return part.to(at::kFloat);
    return array_.values.dim() == 4 ? part : part.to(at::kFloat).div_(255);  // Split::load scales images.
  }

  StoredArray array_;
  Meaning bytes_;
  Tensor converted_;
};

/// For each key of the data set, the files that it names.
using Sources = std::map<std::string, std::vector<DataFile>>;

class Arrays : public Dataset {
 public:
  /// Bytes of [N, H, W] are grey images. `targets` is nothing for inputs to predict from.
  Arrays(const StoredArray& inputs, Column::Meaning bytes, std::optional<Column> targets, Sources sources)
      : stored_inputs_(inputs),
        inputs_(as_images(inputs), bytes),
        targets_(std::move(targets)),
        sources_(std::move(sources)) {
    if (targets_ && inputs_.size() != targets_->size()) {
      throw UsageError("its files do not belong together: one holds {} samples and the other {}",
                       inputs_.size(), targets_->size());
    }
  }

  int64_t size() const override { return inputs_.size(); }

  Sample get(int64_t index) const override {
    return {inputs_.get(index), targets_ ? targets_->get(index) : at::scalar_tensor(index, at::kLong)};
  }

  std::vector<int64_t> extremes() const override {
    const Tensor labels = targets_ ? targets_->converted() : Tensor();
    if (!labels.defined()) return {};
    const int64_t each = labels.numel() / labels.size(0);
    return {labels.argmin().item<int64_t>() / each, labels.argmax().item<int64_t>() / each};
  }

  void expect_tokens() override {
    if (inputs_.holds_bytes()) inputs_ = {stored_inputs_, Column::Meaning::kWholeNumbers};
  }

  std::string describe_values() const override {
    std::string text =
        inputs_.holds_bytes() ? fmt::format("the inputs are bytes, {}", inputs_.describe_bytes()) : "";
    if (!targets_ || !targets_->holds_bytes() || targets_->array().values.dim() == 1) return text;
    return fmt::format("{}{}the targets are bytes, {}", text, text.empty() ? "" : "; ",
                       targets_->describe_bytes());
  }

  Settings fingerprints() const override { return for_each_key(&DataFile::fingerprint); }
  Settings sampled_fingerprints() const override { return for_each_key(fingerprint_ends); }

  Path changed_file() const override {
    for (const auto& [key, files] : sources_) {
      if (const auto found = std::ranges::find_if(files, &DataFile::has_changed); found != files.end()) {
        return found->path();
      }
    }
    return {};
  }

 private:
  static StoredArray as_images(StoredArray array) {
    if (array.values.dim() == 3 && array.values.scalar_type() == at::kByte) {
      array.values = array.values.unsqueeze(1);
    }
    return array;
  }

  static std::string fingerprint_ends(const DataFile& file) {
    constexpr size_t kEnd = size_t{32} << 20;
    const std::string_view bytes = file.bytes().view;
    const std::string size = std::to_string(bytes.size());
    const size_t tail = bytes.size() > 2 * kEnd ? bytes.size() - kEnd : std::min(bytes.size(), kEnd);
    return checksum(std::array<std::string_view, 3>{size, bytes.substr(0, kEnd), bytes.substr(tail)});
  }

  Settings for_each_key(const std::function<std::string(const DataFile&)>& fingerprint) const {
    Settings all;
    for (const auto& [key, files] : sources_) {
      for (const DataFile& file : files) all[key] += fingerprint(file);
      if (key == "files") all[key] = checksum(all[key]);
    }
    return all;
  }

  StoredArray stored_inputs_;
  Column inputs_;
  std::optional<Column> targets_;
  Sources sources_;
};

/// Nothing, with the mistake noted, if the file is wrong.
std::optional<StoredArray> load(const Options& options, const std::string& key, Sources& sources,
                                StoredArray (*parse)(const Path&, const Bytes&)) try {
  const Path path = options.path(key);
  if (path.empty()) return std::nullopt;
  return parse(path, sources[key].emplace_back(path).bytes());
} catch (const Error& error) {
  options.refuse(key, error.what());
  return std::nullopt;
}

Column labels_in(StoredArray array) { return {std::move(array), Column::Meaning::kWholeNumbers}; }

/// How a `numpy` section says that its arrays are laid out and scaled.
class NumpyForm {
 public:
  explicit NumpyForm(const Options& options)
      : options_(options),
        interleaved_(options.choice("layout", "NCHW", {"NCHW", "NHWC"}) == "NHWC"),
        input_bytes_(options.flag("scale_inputs", true) ? Column::Meaning::kFractions
                                                        : Column::Meaning::kReals) {
    options.has(kScaleTargetsKey);
  }

  std::shared_ptr<Dataset> pair(StoredArray inputs, std::optional<StoredArray> targets,
                                Sources sources) const {
    if (interleaved_ && inputs.values.dim() != 4) {
      options_.refuse("layout", "the inputs do not have four dimensions");
    }
    require_bytes("scale_inputs", inputs);
    return std::make_shared<Arrays>(channels_first(std::move(inputs)), input_bytes_,
                                    targets ? std::optional(target_column(*targets)) : std::nullopt,
                                    std::move(sources));
  }

 private:
  StoredArray channels_first(StoredArray array) const {
    if (interleaved_ && array.values.dim() == 4) array.values = array.values.permute({0, 3, 1, 2});
    return array;
  }

  void require_bytes(const std::string& key, const StoredArray& array) const {
    if (options_.has(key) && array.values.scalar_type() != at::kByte) {
      options_.refuse(key, "only bytes are ever scaled, and this array holds none");
    }
  }

  Column target_column(const StoredArray& array) const {
    require_bytes(kScaleTargetsKey, array);
    const Tensor& values = array.values;
    if (values.scalar_type() != at::kByte) return labels_in(channels_first(array));
    if (values.dim() != 4) {
      const bool scaled = options_.flag(kScaleTargetsKey, false);
      return {array, scaled ? Column::Meaning::kFractions : Column::Meaning::kWholeNumbers};
    }
    const bool scaled = scales_target_images(options_, values.size(0),
                                             [&](int64_t index) { return values[index].max().item<int>(); });
    return {channels_first(array), scaled ? Column::Meaning::kFractions : Column::Meaning::kReals};
  }

  Options options_;
  bool interleaved_;
  Column::Meaning input_bytes_;
};

/// A file of CIFAR's Python version, as the records of its binary one.
Tensor unpickle_cifar(const DataFile& source, const std::string& labels, int64_t record) try {
  std::string_view bytes = source.bytes().view;
  const Pickle pickle(bytes);
  const std::string key = labels == "cifar10" ? "labels" : labels + "_labels";
  const Pickle::Value* pixels = pickle.root().find("data");
  const Pickle::Value* classes = pickle.root().find(key);
  if (pixels == nullptr || classes == nullptr) {
    throw Error("it lacks `data` or `{}`. For CIFAR-100, set labels to coarse or fine", key);
  }
  const Tensor images = whole_numbers_in(*pixels);
  const Tensor numbers = whole_numbers_in(*classes).reshape({-1, 1});
  if (images.scalar_type() != at::kByte || images.numel() != numbers.size(0) * kCifarPixels ||
      !numbers.to(at::kByte).to(numbers.dtype()).equal(numbers)) {
    throw Error("it does not have {} bytes and a label below 256 for each image", kCifarPixels);
  }
  return at::cat({numbers.to(at::kByte).expand({-1, record - kCifarPixels}), images.view({-1, kCifarPixels})},
                 1);
} catch (const Error& error) {
  throw UsageError("cannot read {} as CIFAR: {}", source.path().native(), error.what());
}

Tensor read_cifar_records(const DataFile& source, const std::string& labels, int64_t record) {
  const Path& path = source.path();
  const Bytes& file = source.bytes();
  if (is_pickle(file.view)) return unpickle_cifar(source, labels, record);  // No label is that large.
  if (!file.view.empty() && file.view.size() % record == 0) {
    return tensor_over(file, 0, {std::ssize(file.view) / record, record}, at::kByte);
  }
  refuse_foreign_file(path, file.view, "name the files of CIFAR's binary or Python version");
  throw UsageError("{} is not whole records of {} bytes: it is truncated, or labels should be {}",
                   path.native(), record, labels == "cifar10" ? "coarse or fine, for CIFAR-100" : "cifar10");
}

}  // namespace

std::shared_ptr<Dataset> read_idx(const Options& options) {
  Sources sources;
  const auto images = load(options, "images", sources, parse_idx);
  const auto labels = load(options, "labels", sources, parse_idx);
  if (!images || !labels) return nullptr;
  if (images->values.dim() < 2 || images->values.dim() > 4 || labels->values.dim() != 1) {
    throw UsageError("images holds {} and labels holds {}; are they swapped?",
                     Tree(images->values).describe(), Tree(labels->values).describe());
  }
  return std::make_shared<Arrays>(*images, Column::Meaning::kFractions, labels_in(*labels),
                                  std::move(sources));
}

std::shared_ptr<Dataset> read_cifar(const Options& options) {
  const std::string labels = options.choice("labels", "cifar10", {"cifar10", "coarse", "fine"});
  const int64_t record = kCifarPixels + (labels == "cifar10" ? 1 : 2);
  Sources sources;
  std::vector<Tensor> parts;
  for (const Path& path : options.paths("files")) {
    parts.push_back(read_cifar_records(sources["files"].emplace_back(path), labels, record));
  }
  if (parts.empty()) return nullptr;
  const Tensor records = parts.size() == 1 ? parts[0] : at::cat(parts);
  return std::make_shared<Arrays>(
      StoredArray{records.slice(1, record - kCifarPixels).unflatten(1, {3, 32, 32})},
      Column::Meaning::kFractions, labels_in({records.select(1, labels == "fine" ? 1 : 0)}),
      std::move(sources));
}

std::shared_ptr<Dataset> read_numpy(const Options& options) {
  const NumpyForm form(options);
  Sources sources;
  const auto inputs = load(options, "inputs", sources, parse_npy);
  const auto targets = load(options, "targets", sources, parse_npy);
  return inputs && targets ? form.pair(*inputs, targets, std::move(sources)) : nullptr;
}

std::shared_ptr<Dataset> open_array_inputs(const Path& path, const Options& like, bool tokens) {
  const Bytes file = DataFile(path).bytes();
  const bool idx = file.view.starts_with(std::string_view("\0\0\x08", 3));
  if (!idx && !is_npy(file.view)) {
    throw UsageError("{} is not a JPEG or PNG image, nor a .npy or IDX array{}", path.native(),
                     tokens ? "; save its tokens with numpy.save" : "");
  }
  StoredArray array = idx ? parse_idx(path, file) : parse_npy(path, file);
  if (tokens && array.values.dim() == 1) array.values = array.values.unsqueeze(0);
  return NumpyForm(like).pair(std::move(array), std::nullopt, {});
}

}  // namespace dtrain::engine
