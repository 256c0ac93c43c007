#include "blas.hpp"

#include <oneapi/dnnl/dnnl.hpp>

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/arange.h>

namespace dtrain::engine::kernels {
namespace {

bool has_whole_rows(const at::Tensor& matrices) {
  return matrices.stride(-1) == 1 && matrices.stride(-2) >= matrices.size(-1);
}

/// A stack of matrices as BLAS names them.
struct Operand {
  explicit Operand(const at::Tensor& matrices)
      : data(static_cast<float*>(matrices.data_ptr())),
        transposed(has_whole_rows(matrices) ? 'N' : 'T'),
        leading(matrices.stride(transposed == 'N' ? -2 : -1)),
        step(matrices.dim() == 3 ? matrices.stride(0) : 0) {}

  float* operator[](int64_t index) const { return data + index * step; }

  float* data;
  char transposed;
  int64_t leading, step;
};

}  // namespace

bool has_fast_sgemm() {
  constexpr auto kAvx2 = static_cast<unsigned>(dnnl::cpu_isa::avx2);  // Later sets have all its bits.
  static const bool kHas = (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & kAvx2) == kAvx2;
  return kHas;
}

bool fits_sgemm(const at::Tensor& matrices) {
  return matrices.scalar_type() == at::kFloat && !matrices.is_neg() && !matrices._is_zerotensor() &&
         (has_whole_rows(matrices) || (matrices.stride(-2) == 1 && matrices.stride(-1) >= matrices.size(-2)));
}

void sgemm(const at::Tensor& left, const at::Tensor& right, const at::Tensor& result, float keep) {
  const Operand a(left);
  const Operand b(right);
  const Operand c(result);
  const auto multiply = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const auto status = dnnl_sgemm(a.transposed, b.transposed, left.size(-2), right.size(-1), left.size(-1),
                                     1, a[i], a.leading, b[i], b.leading, keep, c[i], c.leading);
      dnnl::error::wrap_c_api(status, "cannot multiply matrices");
    }
  };
  // With fewer matrices than threads, oneDNN divides each product.
  const int64_t count = left.dim() == 3 ? left.size(0) : 1;
  count < at::get_num_threads() ? multiply(0, count) : in_parallel(count, multiply);
}

// at::parallel_for is inline, and has threads only in a program that is itself compiled with OpenMP.
void in_parallel(int64_t count, const std::function<void(int64_t, int64_t)>& work) {
  if (count < 2 || at::get_num_threads() == 1) return work(0, count);
  const at::Tensor indices = at::arange(count, at::kLong);
  const auto run = [&](char** data, const int64_t* /*strides*/, int64_t size, int64_t /*rows*/) {
    const int64_t first = *reinterpret_cast<const int64_t*>(data[0]);
    work(first, first + size);
  };
  at::TensorIteratorConfig().add_const_input(indices).build().for_each(run, /*grain_size=*/1);
}

}  // namespace dtrain::engine::kernels
