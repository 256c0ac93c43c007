#pragma once

#include <memory>

namespace dtrain::engine::kernels {

/// While the result lives, large fp32 matrix products, 3x3 convolutions and dropout masks on the CPU are the
/// engine's, whoever calls them. They lie below autograd, which therefore works as ever. It does nothing in a
/// build without oneDNN, or on a CPU without AVX2.
std::shared_ptr<void> override_operators();

}  // namespace dtrain::engine::kernels
