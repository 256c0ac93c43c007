#pragma once

// Winograd's F(4x4, 3x3), which cuDNN uses too, and oneDNN has dropped: a 3x3 convolution with a stride and a
// padding of 1 in a quarter of the multiplications. Its error is a few millionths of the largest result.
// Images are channels-last, and weights may have any strides. Nothing here is differentiable.

#include <ATen/core/Tensor.h>

namespace dtrain::engine::kernels::winograd {

/// Whether the convolution is such a one, and large enough to gain.
bool covers(const at::Tensor& input, const at::Tensor& weight, at::IntArrayRef stride,
            at::IntArrayRef padding);

/// The bias may be undefined.
at::Tensor convolve(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias);

/// `outgoing` is the gradient of the output.
at::Tensor input_gradient(const at::Tensor& outgoing, const at::Tensor& weight);
at::Tensor weight_gradient(const at::Tensor& outgoing, const at::Tensor& input, const at::Tensor& weight);

}  // namespace dtrain::engine::kernels::winograd
