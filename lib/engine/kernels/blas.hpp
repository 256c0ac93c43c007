#pragma once

#include <functional>

#include <ATen/core/Tensor.h>

namespace dtrain::engine::kernels {

/// Whether oneDNN generates its sgemm for this CPU. Elsewhere that is a slow reference.
bool has_fast_sgemm();

/// Whether sgemm can take the last two dimensions as they lie: fp32, with rows or columns in one piece.
bool fits_sgemm(const at::Tensor& matrices);

/// result = left @ right + keep * result, for matrices or stacks of them that fit. The result's rows must be
/// in one piece. With a `keep` of 0 it is not read.
void sgemm(const at::Tensor& left, const at::Tensor& right, const at::Tensor& result, float keep = 0);

/// Divides [0, count) among LibTorch's threads.
void in_parallel(int64_t count, const std::function<void(int64_t begin, int64_t end)>& work);

}  // namespace dtrain::engine::kernels
