// A flat file of tokens, as a data set for predicting the next one.

#include "array_file.hpp"
#include "data_file.hpp"
#include "dtrain/engine/core/foreign_files.hpp"
#include "dtrain/engine/core/raw_tensor.hpp"
#include "readers.hpp"

namespace dtrain::engine {
namespace {

const std::map<std::string, at::ScalarType> kTypes = {{"uint8", at::kByte},    {"uint16", at::kUInt16},
                                                      {"uint32", at::kUInt32}, {"int16", at::kShort},
                                                      {"int32", at::kInt},     {"int64", at::kLong}};

class Tokens : public Dataset {
 public:
  explicit Tokens(const Options& options)
      : path_(options.path("file")), length_(options.integer("sequence_length", kRequired)) {
    const std::string type =
        options.choice("dtype", "", {"uint8", "uint16", "uint32", "int16", "int32", "int64"});
    if (path_.empty() || (type.empty() && options.has("dtype"))) return;
    const Bytes& file = file_.emplace(path_, DataFile::Access::kMapped).bytes();
    tokens_ = is_npy(file.view) ? from_npy(file, type) : from_raw(file, type);
    if (tokens_.values.numel() <= length_) {
      throw UsageError("{} holds {} tokens, and one sample with its target takes {}; lower sequence_length",
                       path_.native(), tokens_.values.numel(), length_ + 1);
    }
  }

  int64_t size() const override {
    return tokens_.values.defined() ? (tokens_.values.numel() - 1) / length_ : 0;
  }

  Sample get(int64_t index) const override {
    const Tensor tokens = tokens_.widened(tokens_.values.narrow(0, index * length_, length_ + 1));
    return {tokens.narrow(0, 0, length_), tokens.narrow(0, 1, length_)};
  }

  std::vector<int64_t> extremes() const override { return {size() - 1}; }
  bool is_token_sequence() const override { return true; }
  Settings fingerprints() const override { return {{"file", file_->fingerprint()}}; }
  std::filesystem::path changed_file() const override { return file_->has_changed() ? path_ : ""; }

 private:
  StoredArray from_npy(const Bytes& file, const std::string& type) const {
    StoredArray array = parse_npy(path_, file);
    const Tensor& values = array.values;
    if (values.dim() != 1 || values.is_floating_point() ||
        (!type.empty() && kTypes.at(type) != values.scalar_type())) {
      throw UsageError("{} holds {}, and should hold one flat list of {}", path_.native(),
                       Tree(values).describe(), type.empty() ? "whole numbers" : type);
    }
    return array;
  }

  StoredArray from_raw(const Bytes& file, const std::string& type) const {
    // Any bytes are tokens, so only marks too long to come by chance can tell another kind of file.
    if (file.view.starts_with("PK\x03\x04") || file.view.starts_with("version https://git-lfs")) {
      refuse_foreign_file(path_, file.view, "write the tokens with numpy's tofile or save");
    }
    if (is_gzipped(file.view)) throw UsageError("{} is gzipped; unpack it", path_.native());
    if (type.empty()) {
      throw UsageError("give the dtype in which {} was written, such as uint16", path_.native());
    }
    const size_t width = c10::elementSize(kTypes.at(type));
    if (file.view.empty() || file.view.size() % width != 0) {
      throw UsageError("{} has {} bytes, which are not tokens of {}: it is truncated, or has another dtype",
                       path_.native(), file.view.size(), type);
    }
    return {tensor_over(file, 0, {static_cast<int64_t>(file.view.size() / width)}, kTypes.at(type))};
  }

  std::filesystem::path path_;
  int64_t length_;
  std::optional<DataFile> file_;
  StoredArray tokens_;
};

}  // namespace

std::shared_ptr<Dataset> read_tokens(const Options& options) { return std::make_shared<Tokens>(options); }

}  // namespace dtrain::engine
