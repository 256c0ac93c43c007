#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

#include "dtrain/engine/core/bytes.hpp"
#include "dtrain/engine/data/data.hpp"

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
class BatchColumn {
 public:
  BatchColumn(const Split& split, std::span<const int64_t> samples, const char* name)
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

}  // namespace

Order Split::order(int64_t epoch) const {
  if (!shuffle) return index;
  Random random(Purpose::kOrder, {seed, epoch});
  Order shuffled = dataset->is_token_sequence() ? computed_permutation(random, size)
                                                : listed_order(random.permutation(size));
  return
      [index = index, shuffled = std::move(shuffled)](int64_t position) { return index(shuffled(position)); };
}

Batch Split::load(std::span<const int64_t> samples, int64_t epoch) const {
  std::vector<Sample> piped;
  if (pipeline) {
    const auto seed_of = [&](int64_t sample) { return Random(Purpose::kUser, {seed, epoch, sample}).next(); };
    piped =
        pipeline->load(samples, samples | std::views::transform(seed_of) | std::ranges::to<std::vector>());
    if (pipeline->collates()) return {piped.front().input, piped.front().target, std::ssize(samples)};
  }
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  BatchColumn inputs(*this, samples, "input");
  BatchColumn targets(*this, samples, "target");
  for (const auto [place, index] : std::views::enumerate(samples)) {
    Sample sample = pipeline ? piped[place] : dataset->get(index);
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
      for (const auto& transform : transforms) {
        augments ? transform->apply(scene, random) : transform->apply_without_chance(scene);
      }
      input = std::move(scene.input);
      target = std::move(scene.target);
    }
    inputs.add(input, std::move(sample.input));
    targets.add(target, std::move(sample.target));
  }
  return {inputs.finish(), targets.finish(), std::ssize(samples)};
}

Batch Split::first(int64_t count) const {
  std::vector<int64_t> samples(std::min(count, size));
  for (int64_t position = 0; position < std::ssize(samples); ++position) samples[position] = index(position);
  return load(samples, 0);
}

}  // namespace dtrain::engine
