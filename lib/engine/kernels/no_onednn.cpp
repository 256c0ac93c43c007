#include "dtrain/engine/kernels/kernels.hpp"
#include "dtrain/engine/kernels/overrides.hpp"

namespace dtrain::engine::kernels {

std::optional<Tensor> linear(const Tensor&, const Tensor&, const Tensor&) { return {}; }
std::optional<Tensor> conv2d(const Tensor&, const Tensor&, const Tensor&, const Window&) { return {}; }
std::optional<Tensor> max_pool2d(const Tensor&, const Window&) { return {}; }
std::optional<Normalised> batch_norm2d(const Tensor&, const Tensor&, const Tensor&, double, bool) {
  return {};
}
std::optional<Tensor> self_attention(const Tensor&) { return {}; }
std::shared_ptr<void> override_operators() { return nullptr; }

}  // namespace dtrain::engine::kernels
