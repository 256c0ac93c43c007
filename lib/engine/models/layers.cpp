#include "dtrain/engine/models/layers.hpp"

#include <cmath>

#include <ATen/ATen.h>

#include "dtrain/engine/kernels/kernels.hpp"
#include "dtrain/engine/models/batch_norm.hpp"

namespace dtrain::engine {
namespace {

/// PyTorch's default: uniform within one over the root of the fan-in.
void initialise(const Tensor& weight, const Tensor& bias) {
  const double bound = std::sqrt(static_cast<double>(weight.size(0)) / static_cast<double>(weight.numel()));
  const at::NoGradGuard no_grad;
  weight.uniform_(-bound, bound);
  if (bias.defined()) bias.uniform_(-bound, bound);
}

/// Runs two neighbouring layers together, where that gives the same result with fewer passes over memory.
std::optional<Tensor> run_pair(Model& first, Model& second, const Tree& input) {
  if (first.tapped() || second.tapped()) return std::nullopt;
  if (auto* norm = first.as<BatchNorm>(); norm != nullptr && second.as<Relu>() != nullptr) {
    return norm->run_rectified(input.tensor());
  }
  // The largest of rectified values is the rectified largest, and there are fewer of those.
  if (auto* pool = second.as<MaxPool2d>(); pool != nullptr && first.as<Relu>() != nullptr) {
    return pool->run(input.tensor()).relu();
  }
  return std::nullopt;
}

}  // namespace

Linear::Linear(int64_t inputs, int64_t outputs, bool has_bias)
    : weight(add_parameter("weight", {outputs, inputs})) {
  if (has_bias) bias = add_parameter("bias", {outputs});
  initialise(weight, bias);
}

Tensor Linear::compute(const Tensor& input) {
  TORCH_CHECK(input.is_floating_point(),
              "whole numbers are tokens for an Embedding; save features as float32");
  if (auto output = kernels::linear(input, weight, bias)) return *output;
  return at::linear(input, weight, bias);
}

Conv2d::Conv2d(const Shape& shape) : shape_(shape) {
  if (shape.inputs % shape.groups != 0 || shape.outputs % shape.groups != 0) {
    throw UsageError("in_channels and out_channels must both be multiples of groups, {}", shape.groups);
  }
  const auto [rows, columns] =
      shape.transposed ? std::pair(shape.inputs, shape.outputs) : std::pair(shape.outputs, shape.inputs);
  weight = add_parameter("weight", {rows, columns / shape.groups, shape.kernel[0], shape.kernel[1]});
  if (shape.has_bias) bias = add_parameter("bias", {shape.outputs});
  initialise(weight, bias);
}

Tensor Conv2d::compute(const Tensor& input) {
  if (shape_.transposed) {
    return at::conv_transpose2d(input, weight, bias, shape_.stride, shape_.padding, shape_.output_padding,
                                shape_.groups, shape_.dilation);
  }
  if (shape_.groups == 1 && shape_.dilation == Options::Pair{1, 1}) {
    if (auto output = kernels::conv2d(input, weight, bias, {shape_.kernel, shape_.stride, shape_.padding})) {
      return *output;
    }
  }
  return at::conv2d(input, weight, bias, shape_.stride, shape_.padding, shape_.dilation, shape_.groups);
}

LayerNorm::LayerNorm(std::vector<int64_t> shape, double eps, bool affine, bool has_bias)
    : shape_(std::move(shape)), eps_(eps) {
  if (affine) weight_ = add_parameter("weight", shape_, 1);
  if (affine && has_bias) bias_ = add_parameter("bias", shape_);
}

Tensor LayerNorm::compute(const Tensor& input) { return at::layer_norm(input, shape_, weight_, bias_, eps_); }

Tensor Relu::compute(const Tensor& input) { return in_place_ ? input.relu_() : input.relu(); }

Tensor MaxPool2d::compute(const Tensor& input) {
  const auto& [kernel, stride, padding, dilation, ceil_mode] = shape_;
  if (!ceil_mode && dilation == Options::Pair{1, 1}) {
    if (auto output = kernels::max_pool2d(input, {kernel, stride, padding})) return *output;
  }
  return at::max_pool2d(input, kernel, stride, padding, dilation, ceil_mode);
}

void Sequential::append(std::shared_ptr<Model> layer, std::string where, std::string name) {
  for (const Tensor& parameter : layer->parameters()) {
    parameter_bytes_ += static_cast<double>(parameter.nbytes());
  }
  require_memory_for_model(parameter_bytes_);
  register_module(name.empty() ? std::to_string(entries_.size()) : std::move(name), layer);
  entries_.push_back({std::move(layer), std::move(where)});
}

Tree Sequential::forward(const Tree& input) {
  Tree value = input;
  for (size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    try {
      const auto fused =
          i + 1 < entries_.size() ? run_pair(*entry.layer, *entries_[i + 1].layer, value) : std::nullopt;
      value = fused ? *fused : (*entry.layer)(value);
      if (fused) ++i;
    } catch (const c10::Error& error) {
      if (entry.where.empty()) throw;
      throw Error("{}: cannot take {}: {}", entry.where, value.describe(), error.what_without_backtrace());
    }
  }
  return value;
}

}  // namespace dtrain::engine
