#pragma once

#include <map>
#include <oneapi/dnnl/dnnl.hpp>
#include <span>
#include <unordered_map>

#include <ATen/core/Tensor.h>

namespace dtrain::engine::kernels {

/// A tensor in one of oneDNN's roles, such as DNNL_ARG_SRC. One that is undefined is left out.
struct Argument {
  int role;
  const at::Tensor& tensor;
};

const dnnl::engine& cpu();

/// The tensor as it lies in memory; empty for an undefined one.
dnnl::memory::desc layout_of(const at::Tensor& tensor);
/// Its shape, in whatever layout the primitive prefers.
dnnl::memory::desc any_layout(const at::Tensor& tensor);

/// What every primitive is made with: it borrows its scratch memory for each call.
dnnl::primitive_attr attributes();

/// A oneDNN primitive, with the reorders between its layouts and those of the tensors that it was made for.
class Primitive {
 public:
  Primitive(const dnnl::primitive_desc& description, std::span<const Argument> arguments);

  /// Returns the workspace, if the primitive makes one for its backward pass.
  at::Tensor run(std::span<const Argument> arguments);

 private:
  struct Binding {
    dnnl::memory given;
    dnnl::memory wanted;  ///< With the reorder, only if the layouts differ.
    dnnl::reorder reorder;
  };

  dnnl::primitive primitive_;
  std::map<int, Binding> bindings_;
  std::unordered_map<int, dnnl::memory> memories_;
};

/// Runs the primitive that `describe()` gives. It is called only when its call site first sees these layouts
/// and `settings`, which must be all that it depends on.
template <typename Describe>
at::Tensor execute(std::initializer_list<Argument> arguments, std::vector<int64_t> settings,
                   Describe describe) {
  constexpr size_t kMostKept = 256;
  thread_local std::map<std::vector<int64_t>, Primitive> kept;
  for (const auto& [role, tensor] : arguments) {
    if (!tensor.defined()) continue;
    settings.push_back(-role);
    settings.insert(settings.end(), tensor.sizes().begin(), tensor.sizes().end());
    settings.insert(settings.end(), tensor.strides().begin(), tensor.strides().end());
  }
  auto found = kept.find(settings);
  if (found == kept.end()) {
    if (kept.size() == kMostKept) kept.clear();
    found = kept.emplace(std::move(settings), Primitive(describe(), arguments)).first;
  }
  return found->second.run(arguments);
}

/// Over the last two dimensions, whatever the strides. The bias has the result's number of dimensions.
at::Tensor multiply(const at::Tensor& left, const at::Tensor& right, const at::Tensor& result,
                    const at::Tensor& bias = {});

}  // namespace dtrain::engine::kernels
