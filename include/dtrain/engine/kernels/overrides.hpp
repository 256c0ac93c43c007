#pragma once

#include <memory>

namespace dtrain::engine::kernels {

/// While the result lives, LibTorch's own fp32 matrix products and convolutions on the CPU go to oneDNN as
/// the built-in layers' do, whoever calls them. They lie below autograd, which therefore works as ever. In a
/// build without oneDNN it does nothing.
std::shared_ptr<void> override_operators();

}  // namespace dtrain::engine::kernels
