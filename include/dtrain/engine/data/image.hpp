#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace dtrain::engine {

struct Box {
  int64_t top = 0;
  int64_t left = 0;
  int64_t height = 0;
  int64_t width = 0;
};

/// An image on its way into a batch. Cropping, flipping and normalising only change this view of the pixels,
/// so most pipelines touch each pixel once, in write().
struct Image {
  const void* pixels = nullptr;  ///< The top left one.
  std::shared_ptr<const void> owner;
  bool bytes = false;  ///< Otherwise floats.
  int64_t channels = 0, height = 0, width = 0;
  ptrdiff_t channel_stride = 0, row_stride = 0, column_stride = 0;
  /// A pixel stands for `pixel * scale[channel] + shift[channel]`.
  std::vector<float> scale, shift;

  /// What lies outside the image is zero.
  void crop(const Box& box);
  void flip();
  /// Bilinear with antialiasing, as torchvision and Pillow do it.
  void resize(int64_t new_height, int64_t new_width);

  /// Writes the values with their channels interleaved, and rows `row_floats` apart.
  void write(float* output, ptrdiff_t row_floats) const;
};

}  // namespace dtrain::engine
