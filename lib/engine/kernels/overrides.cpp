#include "dtrain/engine/kernels/overrides.hpp"

#include <ATen/CPUFunctions.h>
#include <ATen/CompositeExplicitAutogradFunctions.h>
#include <torch/library.h>

#include "products.hpp"

namespace dtrain::engine::kernels {
namespace {

/// Below this many multiplications, making a primitive for each new shape costs more than it saves.
constexpr int64_t kLeastWork = 1 << 20;

bool is_matrices(const Tensor& tensor, int64_t dimensions) {
  return tensor.scalar_type() == at::kFloat && tensor.dim() == dimensions && !tensor.is_neg() &&
         !tensor._is_zerotensor() && (tensor.is_contiguous() || tensor.mT().is_contiguous());
}

bool covers_product(const Tensor& left, const Tensor& right, int64_t dimensions) {
  return is_matrices(left, dimensions) && is_matrices(right, dimensions) && left.size(-1) == right.size(-2) &&
         (dimensions == 2 || left.size(0) == right.size(0)) &&
         std::min({left.size(-2), left.size(-1), right.size(-1)}) > 1 &&
         left.numel() * right.size(-1) >= kLeastWork;
}

Tensor mm(const Tensor& left, const Tensor& right) {
  if (!covers_product(left, right, 2)) return at::cpu::mm(left, right);
  return multiply(left, right, at::empty({left.size(0), right.size(1)}, at::kFloat));
}

Tensor addmm(const Tensor& bias, const Tensor& left, const Tensor& right, const at::Scalar& beta,
             const at::Scalar& alpha) {
  if (!covers_product(left, right, 2) || bias.scalar_type() != at::kFloat || !bias.is_contiguous() ||
      bias.sizes() != at::IntArrayRef{right.size(1)} || !beta.equal(1) || !alpha.equal(1)) {
    return at::cpu::addmm(bias, left, right, beta, alpha);
  }
  return multiply(left, right, at::empty({left.size(0), right.size(1)}, at::kFloat), bias.unsqueeze(0));
}

Tensor bmm(const Tensor& left, const Tensor& right) {
  if (!covers_product(left, right, 3)) return at::cpu::bmm(left, right);
  return multiply(left, right, at::empty({left.size(0), left.size(1), right.size(2)}, at::kFloat));
}

std::optional<Geometry> plain_geometry(const Tensor& input, const Tensor& weight, at::IntArrayRef stride,
                                       at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                                       int64_t groups) {
  const auto is_image = [](const Tensor& tensor) {
    return tensor.scalar_type() == at::kFloat && tensor.dim() == 4 && tensor.numel() > 0;
  };
  if (!is_image(input) || !is_image(weight) || !input.is_contiguous(kChannelsLast) ||
      !(weight.is_contiguous() || weight.is_contiguous(kChannelsLast)) || transposed || groups != 1 ||
      input.size(1) != weight.size(1) || stride.size() != 2 || padding.size() != 2 ||
      dilation != at::IntArrayRef{1, 1} || std::ranges::min(stride) < 1 || std::ranges::min(padding) < 0) {
    return std::nullopt;
  }
  const Geometry at(
      Window{{weight.size(2), weight.size(3)}, {stride[0], stride[1]}, {padding[0], padding[1]}});
  return at.fits(input) && !input.is_contiguous() ? std::optional(at) : std::nullopt;
}

Tensor convolution(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& optional_bias,
                   at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                   at::IntArrayRef output_padding, int64_t groups) {
  const Tensor bias = optional_bias.value_or(Tensor());
  const auto at = plain_geometry(input, weight, stride, padding, dilation, transposed, groups);
  if (at && (!bias.defined() || (bias.scalar_type() == at::kFloat && bias.is_contiguous() &&
                                 bias.sizes() == at::IntArrayRef{weight.size(0)}))) {
    return convolve(input, weight, bias, *at);
  }
  return at::compositeexplicitautograd::convolution(input, weight, optional_bias, stride, padding, dilation,
                                                    transposed, output_padding, groups);
}

std::tuple<Tensor, Tensor, Tensor> convolution_backward(
    const Tensor& gradient, const Tensor& input, const Tensor& weight, at::OptionalIntArrayRef bias_sizes,
    at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
    at::IntArrayRef output_padding, int64_t groups, std::array<bool, 3> wanted) {
  const auto at = plain_geometry(input, weight, stride, padding, dilation, transposed, groups);
  if (!at || gradient.scalar_type() != at::kFloat) {
    return at::compositeexplicitautograd::convolution_backward(gradient, input, weight, bias_sizes, stride,
                                                               padding, dilation, transposed, output_padding,
                                                               groups, wanted);
  }
  return std::tuple_cat(convolution_gradients(gradient, input, weight, *at, wanted));
}

/// LibTorch warns of every kernel that is replaced.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

std::shared_ptr<void> override_operators() {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto library = std::make_shared<torch::Library>(torch::Library::IMPL, "aten", c10::DispatchKey::CPU,
                                                  __FILE__, __LINE__);
  library->impl("mm", TORCH_FN(mm));
  library->impl("addmm", TORCH_FN(addmm));
  library->impl("bmm", TORCH_FN(bmm));
  library->impl("convolution", TORCH_FN(convolution));
  library->impl("convolution_backward", TORCH_FN(convolution_backward));
  return library;
}

}  // namespace dtrain::engine::kernels
