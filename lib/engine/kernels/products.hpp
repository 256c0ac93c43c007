#pragma once

// Matrix products and convolutions of fp32 tensors, without autograd.

#include <ATen/ATen.h>

#include "dtrain/engine/kernels/kernels.hpp"
#include "primitive.hpp"

namespace dtrain::engine::kernels {

using Dims = dnnl::memory::dims;

inline constexpr auto kTraining = dnnl::prop_kind::forward_training;
inline constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;

inline Tensor new_image(at::IntArrayRef shape) { return at::empty(shape, at::kFloat, kChannelsLast); }

/// A Window as oneDNN and autograd take it.
struct Geometry {
  explicit Geometry(const Window& window)
      : all{window.size[0],   window.size[1],    window.stride[0],
            window.stride[1], window.padding[0], window.padding[1]} {}
  explicit Geometry(const c10::IValue& saved) : all(saved.toIntVector()) {}

  Dims size() const { return {all[0], all[1]}; }
  Dims stride() const { return {all[2], all[3]}; }
  Dims padding() const { return {all[4], all[5]}; }

  bool fits(const Tensor& input) const {
    return input.size(2) + 2 * all[4] >= all[0] && input.size(3) + 2 * all[5] >= all[1];
  }

  Tensor new_output(const Tensor& input, int64_t channels) const {
    const auto side = [&](int axis) {
      return (input.size(2 + axis) + 2 * all[4 + axis] - all[axis]) / all[2 + axis] + 1;
    };
    return new_image({input.size(0), channels, side(0), side(1)});
  }

  std::vector<int64_t> all;
};

/// Over the last two dimensions, whatever the strides. The bias has the result's number of dimensions.
Tensor multiply(const Tensor& left, const Tensor& right, const Tensor& result, const Tensor& bias = {});

/// The input is channels_last, and the bias may be undefined.
Tensor convolve(const Tensor& input, const Tensor& weight, const Tensor& bias, const Geometry& at);

/// Those of the input, the weight and the bias, where they are `wanted`.
std::array<Tensor, 3> convolution_gradients(const Tensor& gradient, const Tensor& input, const Tensor& weight,
                                            const Geometry& at, std::array<bool, 3> wanted);

}  // namespace dtrain::engine::kernels
