#include "dtrain/engine/data/data.hpp"

#include <algorithm>
#include <cmath>

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

#include "dtrain/engine/core/bytes.hpp"
#include "readers.hpp"

namespace dtrain::engine {
namespace {

std::optional<Image> as_image(const Tree& tree) {
  if (!tree.is_tensor() || !tree.tensor().defined()) return std::nullopt;
  const Tensor& tensor = tree.tensor();
  const bool bytes = tensor.scalar_type() == at::kByte;
  if (tensor.dim() != 3 || tensor.numel() == 0 || (!bytes && tensor.scalar_type() != at::kFloat)) {
    return std::nullopt;
  }
  return Image{.pixels = tensor.const_data_ptr(),
               .owner = std::make_shared<Tensor>(tensor),
               .bytes = bytes,
               .channels = tensor.size(0),
               .height = tensor.size(1),
               .width = tensor.size(2),
               .channel_stride = tensor.stride(0),
               .row_stride = tensor.stride(1),
               .column_stride = tensor.stride(2),
               .scale = std::vector<float>(tensor.size(0), bytes ? 1.0F / 255 : 1.0F),
               .shift = std::vector<float>(tensor.size(0))};
}

/// The inputs or the targets of a batch. Images are written straight into their place, while still in cache.
class Column {
 public:
  Column(const Split& split, std::span<const int64_t> samples, const char* name)
      : split_(split), samples_(samples), name_(name) {}

  /// Takes the image if there is one, and otherwise the tree.
  void add(const std::optional<Image>& image, Tree tree) {
    if (image) return write(*image);
    trees_.push_back(std::move(tree));
  }

  Tree finish() const {
    if (written_ == 0) return collate(trees_, name_);
    if (!trees_.empty()) throw UsageError("cannot batch {}: only some samples are images", name_);
    return split_.channels_last ? images_ : images_.contiguous();
  }

 private:
  void write(const Image& image) {
    const std::array shape{std::ssize(samples_), image.channels, image.height, image.width};
    const int64_t floats = image.channels * image.height * image.width;
    if (!images_.defined()) {
      require_memory(4.0 * static_cast<double>(floats) * static_cast<double>(samples_.size()),
                     "a batch of images");
      images_ = at::empty(shape, at::kFloat, at::MemoryFormat::ChannelsLast);
    }
    if (images_.sizes() != shape) {
      throw UsageError(
          "cannot batch images of different sizes: {} gives {} x {} and {} gives {} x {}. End the transforms "
          "with a crop, or a Resize to both a height and a width, such as size: [224, 224]",
          split_.dataset->describe(samples_[0]), images_.size(2), images_.size(3),
          split_.dataset->describe(samples_[written_]), image.height, image.width);
    }
    image.write(images_.mutable_data_ptr<float>() + floats * written_++, image.width * image.channels);
  }

  const Split& split_;
  std::span<const int64_t> samples_;
  const char* name_;
  std::vector<Tree> trees_;
  Tensor images_;
  int64_t written_ = 0;
};

void read_transforms(const Options& options, Split& split) {
  for (const Options& item : options.sections("transforms")) {
    split.transforms.push_back(transforms().make(item));
  }
}

void read_samples(const Options& options, Split& split) {
  split.dataset = datasets().make(options);
  if (!split.dataset || !options.sound()) return;
  if (split.dataset->size() < 1) options.refuse("", "the data set is empty");
  options.identify("samples", std::to_string(split.dataset->size()));
  options.attempt([&] {
    require_memory(16.0 * static_cast<double>(split.dataset->size()), "the order of the samples");
    split.indices.resize(split.dataset->size());
  });
  std::iota(split.indices.begin(), split.indices.end(), 0);
}

/// Moves a seeded share of the training samples to `eval`.
void hold_out(const Options& options, Split& train, Split& eval) {
  const double share = options.number("split", kRequired, kFraction);
  if (train.indices.empty()) return;
  const int64_t count = std::llround(share * static_cast<double>(train.size()));
  if (count == 0 || count == train.size()) {
    options.refuse("split", fmt::format("it leaves one side of the {} samples empty", train.size()));
  }
  const auto order = Random(Purpose::kSplit, {train.seed}).permutation(train.size());
  eval.dataset = train.dataset;
  eval.indices.assign(order.begin(), order.begin() + count);
  train.indices.assign(order.begin() + count, order.end());
  std::ranges::sort(eval.indices);
  std::ranges::sort(train.indices);
}

Split read_eval(const Options& options, Split& train) {
  Split eval{.channels_last = train.channels_last, .seed = train.seed};
  read_transforms(options, eval);
  if (options.has("split")) {
    hold_out(options, train, eval);
    return eval;
  }
  read_samples(options, eval);
  if (eval.dataset && train.dataset && !train.dataset->classes().empty()) {
    options.attempt([&] { eval.dataset->number_classes(train.dataset->classes()); });
  }
  return eval;
}

}  // namespace

Registry<Dataset>& datasets() {
  static Registry<Dataset> registry{{"cifar", read_cifar},
                                    {"idx", read_idx},
                                    {"image_folder", read_image_folder},
                                    {"numpy", read_numpy},
                                    {"paired_folders", read_paired_folders}};
  return registry;
}

std::vector<int64_t> Split::order(int64_t epoch) const {
  if (!shuffle) return indices;
  std::vector<int64_t> shuffled = Random(Purpose::kOrder, {seed, epoch}).permutation(size());
  for (int64_t& position : shuffled) position = indices[position];
  return shuffled;
}

Batch Split::load(std::span<const int64_t> samples, int64_t epoch) const {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  Column inputs(*this, samples, "input");
  Column targets(*this, samples, "target");
  for (const int64_t index : samples) {
    Sample sample = dataset->get(index);
    std::optional<Image> input = as_image(sample.input);
    std::optional<Image> target = as_image(sample.target);
    if (!transforms.empty()) {
      if (!input) {
        throw UsageError("transforms need CHW images, but the input is {}", sample.input.describe());
      }
      const bool label = sample.target.is_tensor() && sample.target.tensor().dim() < 2;
      const bool spatial = !label && !target;
      Scene scene{std::move(*input), std::move(target), spatial};
      Random random(Purpose::kAugmentation, {seed, epoch, index});
      for (const auto& transform : transforms) transform->apply(scene, random);
      input = std::move(scene.input);
      target = std::move(scene.target);
    }
    inputs.add(input, std::move(sample.input));
    targets.add(target, std::move(sample.target));
  }
  return {inputs.finish(), targets.finish(), std::ssize(samples)};
}

Data Data::read(const Options& options, int64_t seed, bool channels_last) {
  const auto part = [&](const std::string& key) {
    return options.has("root") ? options.section(key).within(options.path("root")) : options.section(key);
  };
  const Options train = part("train");
  Data data{.train = {.shuffle = train.flag("shuffle", true), .channels_last = channels_last, .seed = seed},
            .drop_last = train.flag("drop_last", false),
            .prefetch = static_cast<int>(options.integer("prefetch", 2, {1, 64}))};
  if (options.has("threads")) data.threads = options.integer("threads", kRequired, {0, 256});
  read_transforms(train, data.train);
  read_samples(train, data.train);
  if (options.has("eval")) data.eval = read_eval(part("eval"), data.train);
  return data;
}

}  // namespace dtrain::engine
