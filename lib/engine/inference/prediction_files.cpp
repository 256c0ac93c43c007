#include "prediction_files.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <set>

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/json.hpp"
#include "dtrain/common/random_hex.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/engine/core/raw_tensor.hpp"
#include "dtrain/engine/data/image_codec.hpp"

namespace dtrain::engine {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

/// Stdout, or a file that takes its name once it is whole.
class Destination {
 public:
  explicit Destination(fs::path path) : path_(std::move(path)) {
    if (path_.empty()) return;
    std::error_code reported_below;
    create_directories(path_.parent_path(), reported_below);
    draft_ = path_.native() + '.' + random_hex(8);
    file_.reset(::open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    if (!file_) throw UsageError("cannot write {}: {}", path_.native(), error_text());
  }
  Destination(const Destination&) = delete;
  Destination& operator=(const Destination&) = delete;
  ~Destination() { ::unlink(draft_.c_str()); }

  /// Returns false if the reader of a pipe has gone.
  bool write(std::string_view bytes) const {
    if (write_all(file_ ? file_.get() : STDOUT_FILENO, bytes)) return true;
    if (errno == EPIPE) return false;
    throw Error("cannot write {}: {}", file_ ? path_.native() : "the predictions", error_text());
  }

  void finish() const {
    if (file_) fs::rename(draft_, path_);
  }

 private:
  fs::path path_, draft_;
  UniqueFd file_;
};

/// With the digits that a float has, where its conversion to a double would show more.
Json number(float value) {
  return std::isfinite(value) ? Json(*parse_number<double>(fmt::to_string(value))) : Json();
}

Json nested(const Tensor& values) {
  if (values.dim() == 0) {
    return values.is_floating_point() ? number(values.item<float>()) : Json(values.item<int64_t>());
  }
  Json list = Json::array();
  for (const Tensor& part : values.unbind()) list.push_back(nested(part));
  return list;
}

Json nested(const Tree& tree) {
  if (tree.is_tensor()) return nested(tree.tensor());
  Json parts = tree.is_list() ? Json::array() : Json::object();
  if (tree.is_list()) {
    for (const Tree& item : tree.list()) parts.push_back(nested(item));
  } else {
    for (const auto& [key, value] : tree.map()) parts[key] = nested(value);
  }
  return parts;
}

class JsonLines : public PredictionWriter {
 public:
  JsonLines(const fs::path& path, std::vector<std::string> classes)
      : destination_(path), classes_(std::move(classes)) {}

  bool write(const Prediction& prediction) override {
    Json line{{"input", prediction.file.native()}};
    if (prediction.row) line["index"] = *prediction.row;
    const Tensor output = prediction.output.is_tensor() ? prediction.output.tensor() : Tensor();
    if (!output.defined()) {
      line["output"] = nested(prediction.output);
    } else if (prediction.task.kind == Task::Kind::kBinary) {
      line.update(binary(output.numel() == 1 ? output.reshape({}) : output));
    } else if (prediction.task.kind != Task::Kind::kClasses) {
      line["output"] = nested(output);
    } else if (output.dim() == 1) {
      line.update(ranked(output));
    } else {
      line["labels"] = nested(output.argmax(*prediction.task.class_axis - 1));
    }
    return destination_.write(dump_json(line) + '\n');
  }

  void finish() override { destination_.finish(); }

 private:
  Json labelled(int64_t label, float probability) const {
    Json json{{"label", label}};
    if (label < std::ssize(classes_)) json["class"] = classes_[label];
    json["probability"] = number(probability);
    return json;
  }

  Json ranked(const Tensor& logits) const {
    constexpr int64_t kTop = 5;
    const Tensor probabilities = logits.softmax(0);
    const Tensor order = logits.argsort(/*stable=*/true, 0, /*descending=*/true);
    Json top = Json::array();
    for (int64_t place = 0; place < std::min(kTop, logits.size(0)); ++place) {
      const int64_t label = order.const_data_ptr<int64_t>()[place];
      top.push_back(labelled(label, probabilities.const_data_ptr<float>()[label]));
    }
    Json json = top.front();
    json["top"] = std::move(top);
    return json;
  }

  /// A probability is that of the label 1, whichever was chosen.
  Json binary(const Tensor& logits) const {
    if (logits.dim() > 0) {
      return {{"labels", nested(logits > 0)}, {"probabilities", nested(logits.sigmoid())}};
    }
    return labelled(logits.item<float>() > 0 ? 1 : 0, logits.sigmoid().item<float>());
  }

  Destination destination_;
  std::vector<std::string> classes_;
};

class NpyArray : public PredictionWriter {
 public:
  NpyArray(const fs::path& path, int64_t count) : destination_(path), count_(count) {}

  bool write(const Prediction& prediction) override {
    const Tensor output = prediction.output.tensor().contiguous();
    if (!shape_) write_header(output.sizes().vec());
    if (output.sizes() != *shape_) {
      throw UsageError(
          "{} gives {}, which does not fit in one array with the others; write a folder or .jsonl",
          prediction.file.native(), Tree(output).describe());
    }
    return destination_.write(bytes_of(output));
  }

  void finish() override { destination_.finish(); }

 private:
  void write_header(std::vector<int64_t> shape) {
    constexpr size_t kLength = 246;  // With the 10 bytes before it, the data is aligned.
    const std::string fields = fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {}), }}",
                                           count_, fmt::join(shape, ", "));
    destination_.write(std::string("\x93NUMPY\1\0", 8) + static_cast<char>(kLength) + '\0' +
                       fmt::format("{:<{}}\n", fields, kLength - 1));
    shape_ = std::move(shape);
  }

  Destination destination_;
  int64_t count_;
  std::optional<std::vector<int64_t>> shape_;
};

class PngFolder : public PredictionWriter {
 public:
  PngFolder(fs::path folder, std::set<fs::path> inputs)
      : folder_(std::move(folder)), taken_(std::move(inputs)) {}

  bool write(const Prediction& prediction) override {
    const Tensor pixels = pixels_of(prediction).permute({1, 2, 0}).contiguous();
    fs::path path = (folder_ / prediction.short_name).replace_extension();
    path += prediction.row ? fmt::format("-{}.png", *prediction.row) : ".png";
    if (!taken_.insert(weakly_canonical(absolute(path))).second) {
      throw UsageError("{} would overwrite an input, or another input's prediction; choose another --output",
                       path.native());
    }
    create_directories(path.parent_path());
    const std::shared_ptr<uint8_t[]> borrowed(std::make_shared<Tensor>(pixels),
                                              pixels.mutable_data_ptr<uint8_t>());
    write_png(path, {borrowed, pixels.size(0), pixels.size(1), static_cast<int>(pixels.size(2))});
    return true;
  }

 private:
  /// Labels as they are, and anything else from [0, 1].
  Tensor pixels_of(const Prediction& prediction) const {
    const Tensor& output = prediction.output.tensor();
    const Task& task = prediction.task;
    const bool labels = task.kind == Task::Kind::kClasses;
    const bool fits = output.dim() == 3 && (labels ? output.size(*task.class_axis - 1) <= 256
                                                   : output.size(0) == 1 || output.size(0) == 3);
    if (!fits) {
      throw UsageError(
          "--output {} is taken as a folder for images, but the model gives {}; end it in .jsonl or .npy",
          folder_.native(), Tree(output).describe());
    }
    if (labels) return output.argmax(*task.class_axis - 1).unsqueeze(0).to(at::kByte);
    return ((task.kind == Task::Kind::kBinary ? output.sigmoid() : output).clamp(0, 1) * 255)
        .round()
        .to(at::kByte);
  }

  fs::path folder_;
  std::set<fs::path> taken_;
};

}  // namespace

bool PredictionWriter::is_folder(const fs::path& path) {
  return is_directory(path) || (!path.empty() && !path.has_extension() && path != "-");
}

std::unique_ptr<PredictionWriter> PredictionWriter::open(const fs::path& path, int64_t count,
                                                         std::vector<std::string> classes,
                                                         const std::vector<fs::path>& inputs) {
  if (path.empty() || path == "-") return std::make_unique<JsonLines>("", std::move(classes));
  std::set<fs::path> taken;
  for (const fs::path& input : inputs) taken.insert(weakly_canonical(absolute(input)));
  if (taken.contains(weakly_canonical(absolute(path)))) {
    throw UsageError("--output {} is one of the inputs, or the job's own; choose another", path.native());
  }
  if (is_folder(path)) return std::make_unique<PngFolder>(path, std::move(taken));
  const std::string suffix = to_lower(path.extension().native());
  if (suffix == ".jsonl") return std::make_unique<JsonLines>(path, std::move(classes));
  if (suffix == ".npy") return std::make_unique<NpyArray>(path, count);
  throw UsageError("cannot write {}: end it in .jsonl or .npy, or for a folder of images in a slash",
                   path.native());
}

}  // namespace dtrain::engine
