#include "products.hpp"

namespace dtrain::engine::kernels {
namespace {

constexpr auto kDirect = dnnl::algorithm::convolution_direct;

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

auto describe_convolution(const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& output,
                          const Geometry& at) {
  return dnnl::convolution_forward::primitive_desc(cpu(), kTraining, kDirect, layout_of(input),
                                                   any_layout(weight), layout_of(bias), layout_of(output),
                                                   at.stride(), at.padding(), at.padding(), attributes());
}

}  // namespace

Tensor multiply(const Tensor& left, const Tensor& right, const Tensor& result, const Tensor& bias) {
  execute({{DNNL_ARG_SRC, left}, {DNNL_ARG_WEIGHTS, right}, {DNNL_ARG_BIAS, bias}, {DNNL_ARG_DST, result}},
          {}, [&] {
            return dnnl::matmul::primitive_desc(cpu(), layout_of(left), layout_of(right), layout_of(bias),
                                                layout_of(result), attributes());
          });
  return result;
}

Tensor convolve(const Tensor& input, const Tensor& weight, const Tensor& bias, const Geometry& at) {
  Tensor output = at.new_output(input, weight.size(0));
  execute({{DNNL_ARG_SRC, input}, {DNNL_ARG_WEIGHTS, weight}, {DNNL_ARG_BIAS, bias}, {DNNL_ARG_DST, output}},
          at.all, [&] {
            // The general kernel is slow to give a grey image channels that do not fill its vectors.
            const bool ragged = input.size(1) == 1 && weight.size(0) > 16 && weight.size(0) % 8 != 0;
            return preferring("jit:avx2", ragged,
                              [&] { return describe_convolution(input, weight, bias, output, at); });
          });
  return output;
}

std::array<Tensor, 3> convolution_gradients(const Tensor& gradient, const Tensor& input, const Tensor& weight,
                                            const Geometry& at, std::array<bool, 3> wanted) {
  const Tensor outgoing = gradient.contiguous(kChannelsLast);
  const auto hint = [&] { return describe_convolution(input, weight, {}, outgoing, at); };
  std::array<Tensor, 3> results;
  if (wanted[0]) {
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
  if (wanted[1]) {
    results[1] = at::empty_like(weight);
    execute({{DNNL_ARG_SRC, input}, {DNNL_ARG_DIFF_DST, outgoing}, {DNNL_ARG_DIFF_WEIGHTS, results[1]}},
            at.all, [&] {
              return dnnl::convolution_backward_weights::primitive_desc(
                  cpu(), kDirect, layout_of(input), any_layout(weight), layout_of(outgoing), at.stride(),
                  at.padding(), at.padding(), hint(), attributes());
            });
  }
  if (wanted[2]) results[2] = outgoing.sum({0, 2, 3});
  return results;
}

}  // namespace dtrain::engine::kernels
