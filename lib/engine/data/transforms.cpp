#include "dtrain/engine/data/transforms.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

namespace dtrain::engine {
namespace {

constexpr Range kSide{1, 1 << 15};

/// Rounds halves to even, as Python does.
int64_t rounded(double value) { return std::llrint(value); }

void crop_centre(Scene& scene, Options::Pair size) {
  const auto start = [](int64_t spare) {
    return spare < 0 ? spare / 2 : rounded(static_cast<double>(spare) / 2);
  };
  scene.crop({start(scene.input.height - size[0]), start(scene.input.width - size[1]), size[0], size[1]});
}

class Normalize : public Transform {
 public:
  explicit Normalize(const Options& options)
      : mean_(options.numbers("mean", kAnyNumber, /*required=*/true)),
        std_(options.numbers("std", kPositive, /*required=*/true)),
        where_(options.where()) {}

  void apply(Scene& scene, Random&) const override {
    Image& image = scene.input;
    for (int64_t channel = 0; channel < image.channels; ++channel) {
      const double deviation = for_channel(std_, channel, image);
      image.scale[channel] = static_cast<float>(image.scale[channel] / deviation);
      image.shift[channel] =
          static_cast<float>((image.shift[channel] - for_channel(mean_, channel, image)) / deviation);
    }
  }

  std::string describe_value_change() const override {
    return fmt::format("Normalize(mean {}, std {})", shortest(mean_), shortest(std_));
  }

 private:
  static std::vector<double> shortest(const std::vector<double>& values) {
    return std::ranges::count(values, values[0]) == std::ssize(values) ? std::vector{values[0]} : values;
  }

  double for_channel(const std::vector<double>& values, int64_t channel, const Image& image) const {
    if (values.size() == 1) return values[0];
    if (std::ssize(values) == image.channels) return values[channel];
    throw UsageError("{}: it has {} values, but the images' channel count is {}", where_, values.size(),
                     image.channels);
  }

  std::vector<double> mean_;
  std::vector<double> std_;
  std::string where_;
};

class ToTensor : public Transform {
 public:
  explicit ToTensor(const Options& options) {
    options.note("", "has nothing to do: images are floats in [0, 1] already");
  }

  void apply(Scene&, Random&) const override {}
};

class RandomHorizontalFlip : public Transform {
 public:
  explicit RandomHorizontalFlip(const Options& options) : chance_(options.number("p", 0.5, kFraction)) {}

  void apply(Scene& scene, Random& random) const override {
    if (random.between(0, 1) < chance_) scene.flip();
  }

  void apply_without_chance(Scene& scene) const override {
    if (chance_ == 1) scene.flip();
  }

 private:
  double chance_;
};

class RandomCrop : public Transform {
 public:
  explicit RandomCrop(const Options& options)
      : size_(options.pair("size", kRequired, kSide)),
        padding_(options.pair("padding", {{0, 0}}, {0, kSide.high})),
        where_(options.where()) {}

  void apply(Scene& scene, Random& random) const override {
    const auto [across, down] = padding_;  // torchvision gives the padding in this order.
    const int64_t spare_rows = scene.input.height + 2 * down - size_[0];
    const int64_t spare_columns = scene.input.width + 2 * across - size_[1];
    if (spare_rows < 0 || spare_columns < 0) {
      throw UsageError("{}: cannot crop {} x {} from an image of {} x {}; add padding or Resize it first",
                       where_, size_[0], size_[1], scene.input.height, scene.input.width);
    }
    scene.crop(
        {random.below(spare_rows + 1) - down, random.below(spare_columns + 1) - across, size_[0], size_[1]});
  }

  void apply_without_chance(Scene& scene) const override { crop_centre(scene, size_); }

 private:
  Options::Pair size_;
  Options::Pair padding_;
  std::string where_;
};

class CenterCrop : public Transform {
 public:
  explicit CenterCrop(const Options& options) : size_(options.pair("size", kRequired, kSide)) {}

  void apply(Scene& scene, Random&) const override { crop_centre(scene, size_); }

 private:
  Options::Pair size_;
};

class Resize : public Transform {
 public:
  explicit Resize(const Options& options)
      : size_(options.pair("size", kRequired, kSide)),
        keeps_shape_(options.integers("size", kSide).size() == 1) {}

  void apply(Scene& scene, Random&) const override {
    if (keeps_shape_) {
      const int64_t shorter = std::min(scene.input.height, scene.input.width);
      scene.resize(size_[0] * scene.input.height / shorter, size_[0] * scene.input.width / shorter);
    } else {
      scene.resize(size_[0], size_[1]);
    }
  }

 private:
  Options::Pair size_;
  bool keeps_shape_;  ///< One number is the length of the shorter side.
};

class RandomResizedCrop : public Transform {
 public:
  explicit RandomResizedCrop(const Options& options)
      : size_(options.pair("size", kRequired, kSide)),
        scale_(read_range(options, "scale", {0.08, 1})),
        ratio_(read_range(options, "ratio", {3.0 / 4, 4.0 / 3})) {}

  void apply(Scene& scene, Random& random) const override {
    scene.crop(choose(scene.input.height, scene.input.width, random));
    scene.resize(size_[0], size_[1]);
  }

  /// The largest middle part that has the shape of `size`.
  void apply_without_chance(Scene& scene) const override {
    const int64_t rows = scene.input.height;
    const int64_t columns = scene.input.width;
    crop_centre(scene, {std::clamp<int64_t>(columns * size_[0] / size_[1], 1, rows),
                        std::clamp<int64_t>(rows * size_[1] / size_[0], 1, columns)});
    scene.resize(size_[0], size_[1]);
  }

 private:
  static Range read_range(const Options& options, const std::string& key, Range fallback) {
    const auto ends = options.numbers(key, {1e-6, 1e6});
    if (ends.size() == 2 && ends[0] <= ends[1]) return {ends[0], ends[1]};
    if (!ends.empty()) options.refuse(key, "expected two numbers, the smaller first");
    return fallback;
  }

  Box choose(int64_t rows, int64_t columns, Random& random) const {
    for (int tries = 0; tries < 10; ++tries) {
      const double area = static_cast<double>(rows * columns) * random.between(scale_.low, scale_.high);
      const double ratio = std::exp(random.between(std::log(ratio_.low), std::log(ratio_.high)));
      const int64_t height = rounded(std::sqrt(area / ratio));
      const int64_t width = rounded(std::sqrt(area * ratio));
      if (height > 0 && height <= rows && width > 0 && width <= columns) {
        return {random.below(rows - height + 1), random.below(columns - width + 1), height, width};
      }
    }
    const int64_t height = std::clamp<int64_t>(rounded(static_cast<double>(columns) / ratio_.low), 1, rows);
    const int64_t width = std::clamp<int64_t>(rounded(static_cast<double>(rows) * ratio_.high), 1, columns);
    return {(rows - height) / 2, (columns - width) / 2, height, width};
  }

  Options::Pair size_;
  Range scale_;
  Range ratio_;
};

}  // namespace

int64_t Scene::target_scale() const {
  if (target_is_spatial) {
    throw UsageError(
        "cannot crop, flip or resize this data: its targets are neither labels nor images, so they "
        "could not follow. Leave out those transforms");
  }
  if (!target) return 0;
  const int64_t scale = target->height / input.height;
  if (target->height != scale * input.height || target->width != scale * input.width) {
    throw UsageError(
        "cannot transform a target of {} x {} with its input of {} x {}: it should be the same "
        "size, or a whole number of times larger",
        target->height, target->width, input.height, input.width);
  }
  return scale;
}

void Scene::crop(const Box& box) {
  if (const int64_t scale = target_scale()) {
    target->crop({box.top * scale, box.left * scale, box.height * scale, box.width * scale});
  }
  input.crop(box);
}

void Scene::flip() {
  if (target_scale() > 0) target->flip();
  input.flip();
}

void Scene::resize(int64_t height, int64_t width) {
  if (const int64_t scale = target_scale()) target->resize(height * scale, width * scale);
  input.resize(height, width);
}

Registry<Transform>& transforms() {
  using Transforms = Registry<Transform>;
  static Transforms registry{
      {"CenterCrop", Transforms::construct<CenterCrop>},
      {"Normalize", Transforms::construct<Normalize>},
      {"RandomCrop", Transforms::construct<RandomCrop>},
      {"RandomHorizontalFlip", Transforms::construct<RandomHorizontalFlip>},
      {"RandomResizedCrop", Transforms::construct<RandomResizedCrop>},
      {"Resize", Transforms::construct<Resize>},
      {"ToTensor", Transforms::construct<ToTensor>},
  };
  return registry;
}

}  // namespace dtrain::engine
