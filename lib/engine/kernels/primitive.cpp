#include "primitive.hpp"

#include <ATen/EmptyTensor.h>

#include "blas.hpp"

namespace dtrain::engine::kernels {
namespace {

bool is_output(int role) {
  return role == DNNL_ARG_DST || role == DNNL_ARG_DIFF_SRC || role == DNNL_ARG_DIFF_WEIGHTS ||
         role == DNNL_ARG_DIFF_BIAS;
}

dnnl::memory unbound(const dnnl::memory::desc& layout) { return {layout, cpu(), DNNL_MEMORY_NONE}; }

at::Tensor lend_memory(const dnnl::memory& memory) {
  const auto size = static_cast<int64_t>(memory.get_desc().get_size());
  at::Tensor bytes = at::detail::empty_cpu({size}, at::kByte);
  memory.set_data_handle(bytes.data_ptr());
  return bytes;
}

}  // namespace

const dnnl::engine& cpu() {
  static const dnnl::engine kEngine(dnnl::engine::kind::cpu, 0);
  return kEngine;
}

dnnl::memory::desc layout_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  if (tensor.dim() == 4 && tensor.is_contiguous(at::MemoryFormat::ChannelsLast)) {
    // By name, since a side of 1 leaves the strides open to other readings.
    return {tensor.sizes().vec(), dnnl::memory::data_type::f32, dnnl::memory::format_tag::nhwc};
  }
  return {tensor.sizes().vec(), dnnl::memory::data_type::f32, tensor.strides().vec()};
}

dnnl::memory::desc any_layout(const at::Tensor& tensor) {
  return {tensor.sizes().vec(), dnnl::memory::data_type::f32, dnnl::memory::format_tag::any};
}

dnnl::primitive_attr attributes() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

Primitive::Primitive(const dnnl::primitive_desc& description, std::span<const Argument> arguments)
    : primitive_(description) {
  for (const auto& [role, tensor] : arguments) {
    if (!tensor.defined()) continue;
    const dnnl::memory::desc wanted = description.query_md(dnnl::query::exec_arg_md, role);
    Binding& binding = bindings_[role];
    binding.given = memories_[role] = unbound(role == DNNL_ARG_WORKSPACE ? wanted : layout_of(tensor));
    if (binding.given.get_desc() == wanted) continue;
    binding.wanted = memories_[role] = unbound(wanted);
    binding.reorder = is_output(role) ? dnnl::reorder(binding.wanted, binding.given)
                                      : dnnl::reorder(binding.given, binding.wanted);
  }
  for (const int role : {DNNL_ARG_SCRATCHPAD, DNNL_ARG_WORKSPACE}) {
    const dnnl::memory::desc wanted = description.query_md(dnnl::query::exec_arg_md, role);
    if (wanted.get_size() > 0) memories_.try_emplace(role, unbound(wanted));
  }
}

at::Tensor Primitive::run(std::span<const Argument> arguments) {
  thread_local const dnnl::stream kStream(cpu());  // Its calls have finished when they return.
  std::vector<at::Tensor> lent;
  for (const auto& [role, tensor] : arguments) {
    if (!tensor.defined()) continue;
    Binding& binding = bindings_[role];
    binding.given.set_data_handle(tensor.data_ptr());
    if (!binding.reorder) continue;
    lent.push_back(lend_memory(binding.wanted));
    if (!is_output(role)) binding.reorder.execute(kStream, binding.given, binding.wanted);
  }
  if (memories_.contains(DNNL_ARG_SCRATCHPAD)) lent.push_back(lend_memory(memories_[DNNL_ARG_SCRATCHPAD]));
  const bool makes_workspace =
      memories_.contains(DNNL_ARG_WORKSPACE) && !bindings_.contains(DNNL_ARG_WORKSPACE);
  at::Tensor workspace = makes_workspace ? lend_memory(memories_[DNNL_ARG_WORKSPACE]) : at::Tensor();

  primitive_.execute(kStream, memories_);
  for (auto& [role, binding] : bindings_) {
    if (binding.reorder && is_output(role)) binding.reorder.execute(kStream, binding.wanted, binding.given);
  }
  return workspace;
}

at::Tensor multiply(const at::Tensor& left, const at::Tensor& right, const at::Tensor& result,
                    const at::Tensor& bias) {
  // The primitive is quicker to start, and on large matrices can take twice as long.
  constexpr int64_t kLongSide = 128;
  if (left.dim() == 2 && std::min({left.size(0), left.size(1), right.size(1)}) >= kLongSide &&
      has_fast_sgemm() && fits_sgemm(left) && fits_sgemm(right) && result.is_contiguous()) {
    sgemm(left, right, bias.defined() ? result.copy_(bias) : result, bias.defined() ? 1 : 0);
    return result;
  }
  execute({{DNNL_ARG_SRC, left}, {DNNL_ARG_WEIGHTS, right}, {DNNL_ARG_BIAS, bias}, {DNNL_ARG_DST, result}},
          {}, [&] {
            return dnnl::matmul::primitive_desc(cpu(), layout_of(left), layout_of(right), layout_of(bias),
                                                layout_of(result), attributes());
          });
  return result;
}

}  // namespace dtrain::engine::kernels
