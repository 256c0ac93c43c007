// Data sets that are folders of JPEG and PNG files.

#include <algorithm>
#include <map>
#include <set>

#include <ATen/ops/scalar_tensor.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/engine/config/identity.hpp"
#include "dtrain/engine/data/inputs.hpp"
#include "image_files.hpp"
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

int read_channels(const Options& options) {
  return options.choice("channels", "3", {"1", "3"}) == "1" ? 1 : 3;
}

class ImageFolder : public Dataset {
 public:
  explicit ImageFolder(const Options& options)
      : channels_(read_channels(options)), root_(options.path("root")) {
    if (root_.empty()) return;
    std::vector<std::string> names = list_images(root_, options);
    std::erase_if(names, [](const std::string& name) { return !name.contains('/'); });
    if (names.empty()) throw UsageError("{} should hold a folder of images for each class", root_.native());
    for (const std::string& name : names) labels_[class_of(name)] = 0;
    for (const auto& entry : labels_) classes_.push_back(entry.first);
    number_classes(classes_);
    files_ = {root_, std::move(names)};
  }

  int64_t size() const override { return files_.size(); }

  Sample get(int64_t index) const override {
    return {as_tensor(files_.decode(index, channels_)),
            at::scalar_tensor(labels_.at(class_of(files_.name(index))), at::kLong)};
  }

  std::string describe(int64_t index) const override { return files_.path(index); }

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

  Settings fingerprints() const override { return {{"root", files_.fingerprint()}}; }

  Settings sampled_fingerprints() const override {
    return {{"root", files_.fingerprint_names()}, {kSampledFilesKey, files_.fingerprint_sample()}};
  }

 private:
  static std::string class_of(const std::string& name) { return name.substr(0, name.find('/')); }

  int channels_;
  fs::path root_;
  ImageFiles files_;
  std::vector<std::string> classes_;
  std::map<std::string, int64_t> labels_;
};

class PairedFolders : public Dataset {
 public:
  explicit PairedFolders(const Options& options) : channels_(read_channels(options)) {
    const fs::path inputs = options.path("inputs");
    const fs::path targets = options.path("targets");
    options.has(kScaleTargetsKey);
    if (inputs.empty() || targets.empty()) return;
    pair_up(inputs, targets, options);
    scaled_ = scales_target_images(options, targets_.size(), [&](int64_t index) {
      const Bitmap bitmap = targets_.decode(index, channels_);
      return bitmap.indexed ? 1 : as_tensor(bitmap, /*scaled=*/false).max().item<int>();
    });
  }

  int64_t size() const override { return inputs_.size(); }

  Sample get(int64_t index) const override {
    return {as_tensor(inputs_.decode(index, channels_)),
            as_tensor(targets_.decode(index, scaled_ ? channels_ : kStoredChannels), scaled_)};
  }

  std::string describe(int64_t index) const override { return inputs_.path(index); }

  Settings fingerprints() const override {
    return {{"inputs", inputs_.fingerprint()}, {"targets", targets_.fingerprint()}};
  }

  Settings sampled_fingerprints() const override {
    return {{"inputs", inputs_.fingerprint_names()},
            {kSampledFilesKey, inputs_.fingerprint_sample() + targets_.fingerprint_sample()}};
  }

 private:
  void pair_up(const fs::path& inputs, const fs::path& targets, const Options& options) {
    std::vector<std::string> input_names;
    std::vector<std::string> target_names;
    auto unpaired = by_stem(targets, options);
    for (auto& [stem, name] : by_stem(inputs, options)) {
      auto partner = unpaired.extract(stem);
      if (!partner) refuse_single(inputs / name, targets);
      input_names.push_back(std::move(name));
      target_names.push_back(std::move(partner.mapped()));
    }
    if (!unpaired.empty()) refuse_single(targets / unpaired.begin()->second, inputs);
    inputs_ = {inputs, std::move(input_names)};
    targets_ = {targets, std::move(target_names)};
  }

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
  ImageFiles inputs_;
  ImageFiles targets_;
  bool scaled_ = true;
};

class Images : public Dataset {
 public:
  Images(ImageFiles files, int channels, bool scaled)
      : files_(std::move(files)), channels_(channels), scaled_(scaled) {}

  int64_t size() const override { return files_.size(); }

  Sample get(int64_t index) const override {
    return {as_tensor(files_.decode(index, channels_), scaled_), at::scalar_tensor(index, at::kLong)};
  }

  std::string describe(int64_t index) const override { return files_.path(index); }

 private:
  ImageFiles files_;
  int channels_;
  bool scaled_;
};

}  // namespace

std::shared_ptr<Dataset> read_image_folder(const Options& options) {
  return std::make_shared<ImageFolder>(options);
}

std::shared_ptr<Dataset> read_paired_folders(const Options& options) {
  return std::make_shared<PairedFolders>(options);
}

std::shared_ptr<Dataset> open_image_inputs(const fs::path& path, const Options& like, int channels) {
  return std::make_shared<Images>(
      is_directory(path) ? ImageFiles(path, list_images(path, like)) : ImageFiles("", {path}), channels,
      like.flag("scale_inputs", true));
}

}  // namespace dtrain::engine
