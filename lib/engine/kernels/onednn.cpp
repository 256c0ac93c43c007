#include <bit>
#include <cmath>

#include <ATen/ATen.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/custom_function.h>

#include "dtrain/engine/kernels/kernels.hpp"
#include "primitive.hpp"
#include "winograd.hpp"

namespace dtrain::engine::kernels {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::Function;
using torch::autograd::variable_list;
using Dims = dnnl::memory::dims;

constexpr auto kTraining = dnnl::prop_kind::forward_training;
constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;

bool covered(const Tensor& input) {
  return input.is_cpu() && input.scalar_type() == at::kFloat && input.numel() > 0 &&
         !at::autocast::is_autocast_enabled(at::kCPU);
}

bool covered_image(const Tensor& input) {
  return covered(input) && input.dim() == 4 && input.is_contiguous(kChannelsLast);
}

/// oneDNN's maximum drops a NaN, where LibTorch's passes it on to the loss, which stops the job.
bool is_finite(const Tensor& tensor) { return std::isfinite(*tensor.detach().sum().const_data_ptr<float>()); }

std::optional<Tensor> if_defined(const Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

Tensor new_image(at::IntArrayRef shape) { return at::empty(shape, at::kFloat, kChannelsLast); }

struct Linear : Function<Linear> {
  static Tensor rows_of(const Tensor& tensor) { return tensor.contiguous().view({-1, tensor.size(-1)}); }

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const std::optional<Tensor>& bias) {
    context->save_for_backward({input, weight, bias.value_or(Tensor())});
    std::vector<int64_t> shape = input.sizes().vec();
    shape.back() = weight.size(0);
    Tensor output = at::empty(shape);
    multiply(rows_of(input), weight.t(), rows_of(output), bias ? bias->unsqueeze(0) : Tensor());
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const Tensor outgoing = rows_of(gradients[0]);
    variable_list results(3);
    if (context->needs_input_grad(0)) {
      results[0] = at::empty(saved[0].sizes());
      multiply(outgoing, saved[1], rows_of(results[0]));
    }
    if (context->needs_input_grad(1)) {
      results[1] = multiply(outgoing.t(), rows_of(saved[0]), at::empty(saved[1].sizes()));
    }
    if (saved[2].defined()) results[2] = outgoing.sum(0);
    return results;
  }
};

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

/// Where oneDNN's first choice is its general AVX2 kernel, and `is_faster`, its implementation of that name.
/// The choice is by shape, never by timing, so every run gives the same bits.
template <typename Make>
auto preferring(std::string_view name, bool is_faster, Make make) {
  auto description = make();
  const std::string_view first = description.impl_info_str();
  if (!is_faster || !first.starts_with("brg_conv") || !first.ends_with(":avx2")) return description;
  while (description.next_impl()) {
    if (description.impl_info_str() == name) return description;
  }
  return make();
}

struct Convolution : Function<Convolution> {
  static constexpr auto kDirect = dnnl::algorithm::convolution_direct;

  static auto describe(const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& output,
                       const Geometry& at) {
    return dnnl::convolution_forward::primitive_desc(cpu(), kTraining, kDirect, layout_of(input),
                                                     any_layout(weight), layout_of(bias), layout_of(output),
                                                     at.stride(), at.padding(), at.padding(), attributes());
  }

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const std::optional<Tensor>& optional_bias, const Geometry& at) {
    const Tensor bias = optional_bias.value_or(Tensor());
    context->save_for_backward({input, weight, bias});
    context->saved_data["geometry"] = at.all;
    if (winograd::covers(input, weight, at.stride(), at.padding())) {
      return winograd::convolve(input, weight, bias);
    }
    Tensor output = at.new_output(input, weight.size(0));
    execute(
        {{DNNL_ARG_SRC, input}, {DNNL_ARG_WEIGHTS, weight}, {DNNL_ARG_BIAS, bias}, {DNNL_ARG_DST, output}},
        at.all, [&] {
          // The general kernel is slow to give a grey image channels that do not fill its vectors.
          const bool ragged = input.size(1) == 1 && weight.size(0) > 16 && weight.size(0) % 8 != 0;
          return preferring("jit:avx2", ragged, [&] { return describe(input, weight, bias, output, at); });
        });
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& input = saved[0];
    const Tensor& weight = saved[1];
    const Tensor outgoing = gradients[0].contiguous(kChannelsLast);
    const Geometry at(context->saved_data["geometry"]);
    const auto hint = [&] { return describe(input, weight, saved[2], outgoing, at); };
    variable_list results(4);
    if (saved[2].defined()) results[2] = outgoing.sum({0, 2, 3});
    if (winograd::covers(input, weight, at.stride(), at.padding())) {
      if (context->needs_input_grad(0)) results[0] = winograd::input_gradient(outgoing, weight);
      if (context->needs_input_grad(1)) results[1] = winograd::weight_gradient(outgoing, input, weight);
      return results;
    }
    if (context->needs_input_grad(0)) {
      results[0] = new_image(input.sizes());
      execute({{DNNL_ARG_DIFF_DST, outgoing}, {DNNL_ARG_WEIGHTS, weight}, {DNNL_ARG_DIFF_SRC, results[0]}},
              at.all, [&] {
                // The general kernel works for each input pixel, and a matrix product for each output pixel.
                const bool shrinks = at.stride() == Dims{1, 1} && weight.size(0) > 16 &&
                                     input.size(2) * input.size(3) >= 2 * outgoing.size(2) * outgoing.size(3);
                return preferring("x64:gemm:jit", shrinks, [&] {
                  return dnnl::convolution_backward_data::primitive_desc(
                      cpu(), kDirect, layout_of(input), any_layout(weight), layout_of(outgoing), at.stride(),
                      at.padding(), at.padding(), hint(), attributes());
                });
              });
    }
    if (context->needs_input_grad(1)) {
      results[1] = at::empty_like(weight);
      execute({{DNNL_ARG_SRC, input}, {DNNL_ARG_DIFF_DST, outgoing}, {DNNL_ARG_DIFF_WEIGHTS, results[1]}},
              at.all, [&] {
                return dnnl::convolution_backward_weights::primitive_desc(
                    cpu(), kDirect, layout_of(input), any_layout(weight), layout_of(outgoing), at.stride(),
                    at.padding(), at.padding(), hint(), attributes());
              });
    }
    return results;
  }
};

/// Remembers each maximum's place in one byte, where LibTorch takes eight.
struct MaxPool : Function<MaxPool> {
  static constexpr auto kMax = dnnl::algorithm::pooling_max;

  static auto describe(const Tensor& input, const Tensor& output, const Geometry& at) {
    return dnnl::pooling_forward::primitive_desc(
        cpu(), kTraining, kMax, layout_of(input), layout_of(output), at.stride(), at.size(),
        /*dilation=*/{0, 0}, at.padding(), at.padding(), attributes());
  }

  static Tensor forward(AutogradContext* context, const Tensor& input, const Geometry& at) {
    Tensor output = at.new_output(input, input.size(1));
    context->saved_data["places"] = execute({{DNNL_ARG_SRC, input}, {DNNL_ARG_DST, output}}, at.all,
                                            [&] { return describe(input, output, at); });
    context->saved_data["shape"] = input.sizes();
    context->saved_data["geometry"] = at.all;
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Tensor outgoing = gradients[0].contiguous(kChannelsLast);
    const Tensor incoming = new_image(context->saved_data["shape"].toIntVector());
    const Geometry at(context->saved_data["geometry"]);
    execute({{DNNL_ARG_DIFF_DST, outgoing},
             {DNNL_ARG_WORKSPACE, context->saved_data["places"].toTensor()},
             {DNNL_ARG_DIFF_SRC, incoming}},
            at.all, [&] {
              return dnnl::pooling_backward::primitive_desc(cpu(), kMax, layout_of(incoming),
                                                            layout_of(outgoing), at.stride(), at.size(),
                                                            /*dilation=*/{0, 0}, at.padding(), at.padding(),
                                                            describe(incoming, outgoing, at), attributes());
            });
    return {incoming, {}};
  }
};

struct BatchNorm : Function<BatchNorm> {
  static dnnl::normalization_flags flags(bool rectify) {
    using enum dnnl::normalization_flags;
    return use_scale | use_shift | (rectify ? fuse_norm_relu : none);
  }

  static auto describe(const Tensor& input, double eps, bool rectify) {
    return dnnl::batch_normalization_forward::primitive_desc(cpu(), kTraining, layout_of(input),
                                                             layout_of(input), static_cast<float>(eps),
                                                             flags(rectify), attributes());
  }

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const Tensor& bias, double eps, bool rectify, const Normalised& statistics) {
    Tensor output = new_image(input.sizes());
    const Tensor mask =
        execute({{DNNL_ARG_SRC, input},
                 {DNNL_ARG_SCALE, weight},
                 {DNNL_ARG_SHIFT, bias},
                 {DNNL_ARG_MEAN, statistics.mean},
                 {DNNL_ARG_VARIANCE, statistics.variance},
                 {DNNL_ARG_DST, output}},
                {std::bit_cast<int64_t>(eps), rectify}, [&] { return describe(input, eps, rectify); });
    context->save_for_backward({input, weight, statistics.mean, statistics.variance, mask});
    context->saved_data["eps"] = eps;
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& input = saved[0];
    const double eps = context->saved_data["eps"].toDouble();
    const bool rectify = saved[4].defined();
    variable_list results{
        new_image(input.sizes()), at::empty_like(saved[1]), at::empty_like(saved[1]), {}, {}, {}};
    execute({{DNNL_ARG_SRC, input},
             {DNNL_ARG_SCALE, saved[1]},
             {DNNL_ARG_MEAN, saved[2]},
             {DNNL_ARG_VARIANCE, saved[3]},
             {DNNL_ARG_WORKSPACE, saved[4]},
             {DNNL_ARG_DIFF_DST, gradients[0].contiguous(kChannelsLast)},
             {DNNL_ARG_DIFF_SRC, results[0]},
             {DNNL_ARG_DIFF_SCALE, results[1]},
             {DNNL_ARG_DIFF_SHIFT, results[2]}},
            {std::bit_cast<int64_t>(eps)}, [&] {
              const dnnl::memory::desc layout = layout_of(input);
              return dnnl::batch_normalization_backward::primitive_desc(
                  cpu(), dnnl::prop_kind::backward, layout, layout, layout, static_cast<float>(eps),
                  flags(rectify), describe(input, eps, rectify), attributes());
            });
    return results;
  }
};

/// Reads heads where they lie, and writes their gradients straight into one tensor.
struct SelfAttention : Function<SelfAttention> {
  static std::vector<Tensor> heads_of(const Tensor& packed) {
    return packed.permute({2, 0, 3, 1, 4}).unbind();
  }
  static double scale_of(const Tensor& packed) { return 1 / std::sqrt(static_cast<double>(packed.size(4))); }

  static Tensor forward(AutogradContext* context, const Tensor& packed) {
    const auto parts = heads_of(packed);
    const int64_t tokens = packed.size(1);
    const Tensor weights =
        multiply(parts[0], parts[1].mT(), at::empty({packed.size(0), packed.size(3), tokens, tokens}));
    const Tensor rows = weights.mul_(scale_of(packed)).view({-1, tokens});
    execute({{DNNL_ARG_SRC, rows}, {DNNL_ARG_DST, rows}}, {}, [&] {
      return dnnl::softmax_forward::primitive_desc(cpu(), kTraining, dnnl::algorithm::softmax_accurate,
                                                   layout_of(rows), layout_of(rows), 1, attributes());
    });
    Tensor output = at::empty(packed.select(2, 0).sizes());
    multiply(weights, parts[2], output.transpose(1, 2));
    context->save_for_backward({packed, weights});
    return output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const variable_list saved = context->get_saved_variables();
    const Tensor& weights = saved[1];
    const Tensor outgoing = gradients[0].contiguous().transpose(1, 2);
    const Tensor incoming = at::empty(saved[0].sizes());
    const auto parts = heads_of(saved[0]);
    const auto results = heads_of(incoming);
    multiply(weights.mT(), outgoing, results[2]);
    // With only AVX2, oneDNN has no vectorised kernel for this.
    const Tensor scores = at::_softmax_backward_data(
        multiply(outgoing, parts[2].mT(), at::empty(weights.sizes())), weights, -1, at::kFloat);
    scores.mul_(scale_of(saved[0]));
    multiply(scores, parts[1], results[0]);
    multiply(scores.mT(), parts[0], results[1]);
    return {incoming};
  }
};

}  // namespace

std::optional<Tensor> linear(const Tensor& input, const Tensor& weight, const Tensor& bias) {
  if (!covered(input) || input.dim() < 2 || input.size(-1) != weight.size(1)) return {};
  return Linear::apply(input, weight, if_defined(bias));
}

std::optional<Tensor> conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias,
                             const Window& window) {
  const Geometry at(window);
  if (!covered_image(input) || input.size(1) != weight.size(1) || !at.fits(input)) return {};
  return Convolution::apply(input, weight, if_defined(bias), at);
}

std::optional<Tensor> max_pool2d(const Tensor& input, const Window& window) {
  const Geometry at(window);
  const bool padding_valid =
      2 * window.padding[0] <= window.size[0] && 2 * window.padding[1] <= window.size[1];
  if (!covered_image(input) || !at.fits(input) || !padding_valid || !is_finite(input)) return {};
  return MaxPool::apply(input, at);
}

std::optional<Normalised> batch_norm2d(const Tensor& input, const Tensor& weight, const Tensor& bias,
                                       double eps, bool rectify) {
  if (!covered_image(input) || !weight.defined()) return {};
  Normalised result{.mean = at::empty({input.size(1)}), .variance = at::empty({input.size(1)})};
  result.output = BatchNorm::apply(input, weight, bias, eps, rectify, result);
  if (rectify && !is_finite(at::cat({result.variance, weight.detach(), bias.detach()}))) return {};
  return result;
}

std::optional<Tensor> self_attention(const Tensor& packed) {
  // Past this, LibTorch's tiled kernel is worth the memory that it saves.
  constexpr int64_t kMostTokens = 256;
  if (!covered(packed) || !packed.is_contiguous() || packed.size(1) > kMostTokens) return {};
  return SelfAttention::apply(packed);
}

}  // namespace dtrain::engine::kernels
