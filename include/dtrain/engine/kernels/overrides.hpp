#pragma once

#include <memory>

namespace dtrain::engine::kernels {

/// While the result lives, the matrix products of fp32 linear layers on the CPU go to oneDNN, whoever calls
/// them. They lie below autograd, which therefore works as ever. In a build without oneDNN it does nothing.
std::shared_ptr<void> override_operators();

}  // namespace dtrain::engine::kernels
