// Data sets that are folders of JPEG and PNG files.

#include <algorithm>
#include <map>
#include <set>

#include <ATen/ops/from_blob.h>
#include <ATen/ops/scalar_tensor.h>
#include <fmt/ranges.h>

#include "dtrain/common/files.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/engine/config/identity.hpp"
#include "dtrain/engine/core/bytes.hpp"
#include "dtrain/engine/core/fingerprint.hpp"
#include "dtrain/engine/data/image_file.hpp"
#include "dtrain/engine/data/inputs.hpp"
#include "readers.hpp"

namespace dtrain::engine {
namespace {

namespace fs = std::filesystem;

constexpr int kDeepest = 16;

bool is_hidden(const fs::path& path) {
  const std::string name = path.filename();
  return name.starts_with('.') || name == "__MACOSX";
}

/// The images at any depth of a folder, by their sorted paths within it.
std::vector<std::string> list_images(const fs::path& folder, const Options& options) {
  static const std::set<std::string> kOtherPictures = {".avif", ".bmp", ".gif",  ".heic", ".pgm",
                                                       ".ppm",  ".tif", ".tiff", ".webp"};
  std::error_code error;
  fs::recursive_directory_iterator entry(folder, fs::directory_options::follow_directory_symlink, error);
  if (error) throw UsageError("cannot read the folder {}: {}", folder.native(), error.message());
  const size_t prefix = (folder / "").native().size();
  std::vector<std::string> names;
  std::vector<std::string> unread;
  for (; entry != fs::end(entry); ++entry) {
    if (is_hidden(entry->path())) {
      entry.disable_recursion_pending();
    } else if (has_image_suffix(entry->path()) && !entry->is_directory()) {
      names.push_back(entry->path().native().substr(prefix));
    } else if (kOtherPictures.contains(to_lower(entry->path().extension().native()))) {
      unread.push_back(entry->path());
    }
    if (entry.depth() > kDeepest) {
      throw UsageError("{} is nested too deep; is a link in a loop?", entry->path().native());
    }
  }
  if (names.empty()) throw UsageError("{} holds no .jpg, .jpeg or .png file", folder.native());
  std::ranges::sort(names);
  std::ranges::sort(unread);
  if (!unread.empty()) options.note("", "leaves out what is neither JPEG nor PNG: " + some_of(unread, 2));
  return names;
}

/// The names count, since they give the labels and the order.
std::string fingerprint(const fs::path& folder, const std::vector<std::string>& names) {
  std::string text = fingerprint_files(folder, names, check_image_format);
  for (const std::string& name : names) text.append(name) += '\0';
  return checksum(text);
}

// These two are how job.json's format 2 knew a folder.

std::string fingerprint_names(const std::vector<std::string>& names) {
  return checksum(std::vector<std::string_view>(names.begin(), names.end()));
}

std::string sample_contents(const fs::path& folder, const std::vector<std::string>& names) {
  constexpr size_t kMostFiles = 1024;
  constexpr size_t kBytes = 16 << 10;
  const size_t count = std::min(names.size(), kMostFiles);
  std::string digests;
  for (size_t i = 0; i < count; ++i) {
    const fs::path file = folder / names[i * names.size() / count];
    std::error_code ignored;  // A file that cannot be read is reported when it is loaded.
    digests += fmt::format("{} {}", file_size(file, ignored), checksum(read_file(file, kBytes).value_or("")));
  }
  return checksum(digests);
}

int read_channels(const Options& options) {
  return options.choice("channels", "3", {"1", "3"}) == "1" ? 1 : 3;
}

/// As bytes, or from 16 bits as floats in [0, 1]. Unless `scaled`, as floats with the file's own values.
Tensor load_image(const fs::path& path, int channels, bool scaled = true) {
  const Bitmap bitmap = decode_image(path, channels);
  Tensor image = at::from_blob(
      bitmap.pixels.get(), {channels, bitmap.height, bitmap.width}, {1, bitmap.width * channels, channels},
      [bitmap](void*) {}, bitmap.deep ? at::kUInt16 : at::kByte);
  if (!scaled) return image.to(at::kFloat);
  return bitmap.deep ? image.to(at::kFloat).div_(65535) : image;
}

class ImageFolder : public Dataset {
 public:
  explicit ImageFolder(const Options& options)
      : channels_(read_channels(options)), root_(options.path("root")) {
    if (root_.empty()) return;
    names_ = list_images(root_, options);
    std::erase_if(names_, [](const std::string& name) { return name.find('/') == std::string::npos; });
    if (names_.empty()) throw UsageError("{} should hold a folder of images for each class", root_.native());
    for (const std::string& name : names_) labels_[class_of(name)] = 0;
    for (const auto& entry : labels_) classes_.push_back(entry.first);
    number_classes(classes_);
  }

  int64_t size() const override { return std::ssize(names_); }

  Sample get(int64_t index) const override {
    return {load_image(root_ / names_[index], channels_),
            at::scalar_tensor(labels_.at(class_of(names_[index])), at::kLong)};
  }

  std::string describe(int64_t index) const override { return root_ / names_[index]; }

  std::vector<int64_t> extremes() const override { return {size() - 1}; }
  std::vector<std::string> classes() const override { return classes_; }

  void number_classes(const std::vector<std::string>& classes) override {
    std::map<std::string_view, int64_t> known;
    for (int64_t label = 0; label < std::ssize(classes); ++label) known[classes[label]] = label;
    for (auto& [name, label] : labels_) {
      if (!known.contains(name)) {
        throw UsageError("{} has the class {:?}, which the training data lacks", root_.native(), name);
      }
      label = known[name];
    }
  }

  Settings fingerprints() const override { return {{"root", fingerprint(root_, names_)}}; }

  Settings sampled_fingerprints() const override {
    return {{"root", fingerprint_names(names_)}, {kSampledFilesKey, sample_contents(root_, names_)}};
  }

 private:
  static std::string class_of(const std::string& name) { return name.substr(0, name.find('/')); }

  int channels_;
  fs::path root_;
  std::vector<std::string> names_;
  std::vector<std::string> classes_;
  std::map<std::string, int64_t> labels_;
};

class PairedFolders : public Dataset {
 public:
  explicit PairedFolders(const Options& options)
      : channels_(read_channels(options)),
        inputs_(options.path("inputs")),
        targets_(options.path("targets")) {
    options.has(kScaleTargetsKey);
    if (inputs_.empty() || targets_.empty()) return;
    auto targets = by_stem(targets_, options);
    for (auto& [stem, name] : by_stem(inputs_, options)) {
      auto partner = targets.extract(stem);
      if (!partner) refuse_single(inputs_ / name, targets_);
      input_names_.push_back(std::move(name));
      target_names_.push_back(std::move(partner.mapped()));
    }
    if (!targets.empty()) refuse_single(targets_ / targets.begin()->second, inputs_);
    scaled_ = scales_target_images(options, std::ssize(target_names_), [&](int64_t index) {
      return load_image(targets_ / target_names_[index], channels_);
    });
  }

  int64_t size() const override { return std::ssize(input_names_); }

  Sample get(int64_t index) const override {
    return {load_image(inputs_ / input_names_[index], channels_),
            load_image(targets_ / target_names_[index], channels_, scaled_)};
  }

  std::string describe(int64_t index) const override { return inputs_ / input_names_[index]; }

  Settings fingerprints() const override {
    return {{"inputs", fingerprint(inputs_, input_names_)},
            {"targets", fingerprint(targets_, target_names_)}};
  }

  Settings sampled_fingerprints() const override {
    return {{"inputs", fingerprint_names(input_names_)},
            {kSampledFilesKey,
             sample_contents(inputs_, input_names_) + sample_contents(targets_, target_names_)}};
  }

 private:
  static std::map<std::string, std::string> by_stem(const fs::path& folder, const Options& options) {
    std::map<std::string, std::string> names;
    for (const std::string& name : list_images(folder, options)) {
      const auto [other, added] = names.emplace(name.substr(0, name.rfind('.')), name);
      if (!added) throw UsageError("{} holds both {} and {}; keep one", folder.native(), other->second, name);
    }
    return names;
  }

  [[noreturn]] static void refuse_single(const fs::path& file, const fs::path& other_folder) {
    throw UsageError("{} has no image of the same name in {}", file.native(), other_folder.native());
  }

  int channels_;
  fs::path inputs_;
  fs::path targets_;
  std::vector<std::string> input_names_;
  std::vector<std::string> target_names_;
  bool scaled_ = true;
};

class Images : public Dataset {
 public:
  Images(std::vector<fs::path> paths, int channels) : paths_(std::move(paths)), channels_(channels) {}

  int64_t size() const override { return std::ssize(paths_); }

  Sample get(int64_t index) const override {
    return {load_image(paths_[index], channels_), at::scalar_tensor(index, at::kLong)};
  }

  std::string describe(int64_t index) const override { return paths_[index]; }

 private:
  std::vector<fs::path> paths_;
  int channels_;
};

}  // namespace

std::shared_ptr<Dataset> read_image_folder(const Options& options) {
  return std::make_shared<ImageFolder>(options);
}

std::shared_ptr<Dataset> open_image_inputs(const fs::path& path, const Options& like, int channels) {
  if (!is_directory(path)) return std::make_shared<Images>(std::vector{path}, channels);
  std::vector<fs::path> paths;
  for (const std::string& name : list_images(path, like)) paths.push_back(path / name);
  return std::make_shared<Images>(std::move(paths), channels);
}

std::shared_ptr<Dataset> read_paired_folders(const Options& options) {
  return std::make_shared<PairedFolders>(options);
}

}  // namespace dtrain::engine
