#include "dtrain/engine/kernels/overrides.hpp"

#include <ATen/CPUFunctions.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "dtrain/engine/kernels/kernels.hpp"
#include "primitive.hpp"

namespace dtrain::engine::kernels {
namespace {

/// Below this many multiplications, making a primitive for each new shape costs more than it saves.
constexpr int64_t kLeastWork = 1 << 20;

bool is_matrix(const Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat && tensor.dim() == 2 && !tensor.is_neg() &&
         !tensor._is_zerotensor();
}

/// Where `right` is transposed, as in a linear layer. In other layouts oneDNN can take twice as long as MKL.
bool covers_product(const Tensor& left, const Tensor& right) {
  return is_matrix(left) && is_matrix(right) && left.size(1) == right.size(0) && left.is_contiguous() &&
         right.mT().is_contiguous() && std::min({left.size(0), left.size(1), right.size(1)}) > 1 &&
         left.numel() * right.size(1) >= kLeastWork;
}

Tensor mm(const Tensor& left, const Tensor& right) {
  if (!covers_product(left, right)) return at::cpu::mm(left, right);
  return multiply(left, right, at::empty({left.size(0), right.size(1)}, at::kFloat));
}

Tensor addmm(const Tensor& bias, const Tensor& left, const Tensor& right, const at::Scalar& beta,
             const at::Scalar& alpha) {
  if (!covers_product(left, right) || bias.scalar_type() != at::kFloat || !bias.is_contiguous() ||
      bias.sizes() != at::IntArrayRef{right.size(1)} || !beta.equal(1) || !alpha.equal(1)) {
    return at::cpu::addmm(bias, left, right, beta, alpha);
  }
  return multiply(left, right, at::empty({left.size(0), right.size(1)}, at::kFloat), bias.unsqueeze(0));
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
  return library;
}

}  // namespace dtrain::engine::kernels
