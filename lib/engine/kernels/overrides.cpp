#include "dtrain/engine/kernels/overrides.hpp"

#include <ATen/ATen.h>
#include <ATen/CPUFunctions.h>
#include <torch/library.h>

#include "blas.hpp"
#include "dtrain/engine/core/random.hpp"
#include "winograd.hpp"

namespace dtrain::engine::kernels {
namespace {

using at::IntArrayRef;
using at::Tensor;

/// Below this many multiplications, a product is not worth taking from LibTorch.
constexpr int64_t kLargeProduct = 1 << 20;

/// Matrices, or with a `rank` of 3 stacks of them. Whatever is wrong is left for LibTorch to tell.
bool covers_product(const Tensor& left, const Tensor& right, int64_t rank) {
  return left.dim() == rank && right.dim() == rank && (rank == 2 || left.size(0) == right.size(0)) &&
         left.size(-1) == right.size(-2) && std::min({left.size(-2), left.size(-1), right.size(-1)}) >= 8 &&
         left.numel() * right.size(-1) >= kLargeProduct && fits_sgemm(left) && fits_sgemm(right);
}

Tensor new_product(const Tensor& left, const Tensor& right) {
  at::DimVector shape(left.sizes());
  shape.back() = right.size(-1);
  return at::empty(shape, at::kFloat);
}

template <int64_t kRank>
Tensor product(const Tensor& left, const Tensor& right) {
  if (!covers_product(left, right, kRank)) {
    return kRank == 2 ? at::cpu::mm(left, right) : at::cpu::bmm(left, right);
  }
  Tensor result = new_product(left, right);
  sgemm(left, right, result);
  return result;
}

Tensor addmm(const Tensor& bias, const Tensor& left, const Tensor& right, const at::Scalar& beta,
             const at::Scalar& alpha) {
  if (!covers_product(left, right, 2) || bias.scalar_type() != at::kFloat ||
      bias.sizes() != IntArrayRef{right.size(1)} || !beta.equal(1) || !alpha.equal(1)) {
    return at::cpu::addmm(bias, left, right, beta, alpha);
  }
  Tensor result = new_product(left, right).copy_(bias);
  sgemm(left, right, result, /*keep=*/1);
  return result;
}

bool is_winograd(const Tensor& input, const Tensor& weight, IntArrayRef stride, IntArrayRef padding,
                 IntArrayRef dilation, bool transposed, int64_t groups) {
  return !transposed && groups == 1 && !stride.empty() && !padding.empty() &&
         std::ranges::count(dilation, 1) == std::ssize(dilation) &&
         winograd::covers(input, weight, stride, padding);
}

Tensor interleaved(const Tensor& image) { return image.contiguous(at::MemoryFormat::ChannelsLast); }

/// As LibTorch lays a convolution's results out, which a model's view() may count on.
Tensor laid_out(const Tensor& result, const Tensor& input, const Tensor& weight) {
  const bool stays = input.suggest_memory_format() == at::MemoryFormat::ChannelsLast ||
                     weight.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
  return stays ? result : result.contiguous();
}

Tensor convolution(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& optional_bias,
                   IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, bool transposed,
                   IntArrayRef output_padding, int64_t groups) {
  const Tensor bias = optional_bias.value_or(Tensor());
  if (!is_winograd(input, weight, stride, padding, dilation, transposed, groups) ||
      (bias.defined() && (bias.scalar_type() != at::kFloat || bias.sizes() != IntArrayRef{weight.size(0)}))) {
    return at::native::convolution(input, weight, optional_bias, stride, padding, dilation, transposed,
                                   output_padding, groups);
  }
  return laid_out(winograd::convolve(interleaved(input), weight, bias), input, weight);
}

std::tuple<Tensor, Tensor, Tensor> convolution_backward(
    const Tensor& gradient, const Tensor& input, const Tensor& weight, at::OptionalIntArrayRef bias_shape,
    IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, bool transposed,
    IntArrayRef output_padding, int64_t groups, std::array<bool, 3> wanted) {
  if (!is_winograd(input, weight, stride, padding, dilation, transposed, groups) ||
      gradient.scalar_type() != at::kFloat ||
      gradient.sizes() != IntArrayRef{input.size(0), weight.size(0), input.size(2), input.size(3)}) {
    return at::native::convolution_backward(gradient, input, weight, bias_shape, stride, padding, dilation,
                                            transposed, output_padding, groups, wanted);
  }
  const Tensor outgoing = interleaved(gradient);
  return {wanted[0] ? laid_out(winograd::input_gradient(outgoing, weight), input, weight) : Tensor(),
          wanted[1] ? winograd::weight_gradient(outgoing, interleaved(input), weight) : Tensor(),
          wanted[2] ? outgoing.sum({0, 2, 3}) : Tensor()};
}

/// Dropout's mask. LibTorch may draw each number from its Mersenne twister; this draws only a seed there, so
/// that restoring the generator still repeats the mask.
Tensor& bernoulli(Tensor& mask, double chance, std::optional<at::Generator> given) {
  constexpr int64_t kBlock = 1 << 12;
  if (mask.scalar_type() != at::kFloat || !mask.is_non_overlapping_and_dense() || mask.numel() < kBlock ||
      std::clamp(chance, 0.0, 1.0) != chance) {
    return at::native::bernoulli_(mask, chance, std::move(given));
  }
  const auto seed = at::empty({}, at::kLong).random_(std::move(given)).item<int64_t>();
  const auto limit = static_cast<uint64_t>(chance * 0x1p53);
  const int64_t size = mask.numel();
  in_parallel((size + kBlock - 1) / kBlock,
              [=, values = mask.mutable_data_ptr<float>()](int64_t begin, int64_t end) {
                for (int64_t block = begin; block < end; ++block) {
                  Random random(Purpose::kForward, {seed, block});
                  for (int64_t i = block * kBlock; i < std::min(size, (block + 1) * kBlock); ++i) {
                    values[i] = static_cast<float>(random.next() >> 11 < limit);
                  }
                }
              });
  return mask;
}

/// LibTorch warns of every kernel that is replaced.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

std::shared_ptr<void> override_operators() {
  if (!has_fast_sgemm()) return nullptr;
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto library = std::make_shared<torch::Library>(torch::Library::IMPL, "aten", c10::DispatchKey::CPU,
                                                  __FILE__, __LINE__);
  library->impl("mm", TORCH_FN(product<2>));
  library->impl("bmm", TORCH_FN(product<3>));
  library->impl("addmm", TORCH_FN(addmm));
  library->impl("convolution", TORCH_FN(convolution));
  library->impl("convolution_backward", TORCH_FN(convolution_backward));
  library->impl("bernoulli_.float", TORCH_FN(bernoulli));
  return library;
}

}  // namespace dtrain::engine::kernels
