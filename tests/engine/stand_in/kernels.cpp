// Operators on the device. Each runs twice on the CPU: at once on zeros, to learn the shapes of its results,
// and later on its stream.

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "stream.hpp"

namespace stand_in {
namespace {

using at::Tensor;
using torch::jit::Stack;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

Stack map_tensors(const Stack& values, const std::function<Tensor(const Tensor&)>& change) {
  Stack changed;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      changed.emplace_back(change(value.toTensor()));
    } else if (value.isList()) {
      c10::impl::GenericList list(value.toList().elementType());
      for (const c10::IValue& item : map_tensors(value.toListRef().vec(), change)) list.push_back(item);
      changed.emplace_back(list);
    } else {
      changed.push_back(value);
    }
  }
  return changed;
}

std::vector<Tensor> tensors_in(const Stack& values) {
  std::vector<Tensor> tensors;
  map_tensors(values, [&](const Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

Tensor zeros_like_on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  const auto size = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1);
  return at::zeros({static_cast<int64_t>(size)}, tensor.scalar_type())
      .as_strided(tensor.sizes(), tensor.strides());
}

/// Only a single number may come from the host.
c10::Device common_device(const c10::OperatorHandle& op, const Stack& arguments) {
  std::optional<c10::Device> device;
  for (const Tensor& tensor : tensors_in(arguments)) {
    if (tensor.is_cpu() && tensor.dim() == 0) continue;
    TORCH_CHECK(!device || tensor.device() == device, op.operator_name(),
                " expected all tensors to be on the same device, but found ", *device, " and ",
                tensor.device());
    device = tensor.device();
  }
  return device.value_or(kType);
}

/// A kernel draws from the device's generator as it was at the launch.
Stack with_generator(const c10::OperatorHandle& op, Stack arguments) {
  if (const auto index = op.schema().argumentIndexWithName("generator")) {
    at::Generator source = at::globalContext().defaultGenerator(kType);
    arguments[*index] = at::detail::createCPUGenerator(source.get<at::CPUGeneratorImpl>()->random64());
  }
  return arguments;
}

Stack call(const c10::OperatorHandle& op, Stack arguments) {
  op.callBoxed(arguments);
  return arguments;
}

/// Device tensors shaped like `results`. Those that are among the trial's arguments stand for the real ones.
Stack allocate_results(const Stack& results, const Stack& trial, const Stack& arguments, c10::Device device) {
  const std::vector<Tensor> tried = tensors_in(trial);
  const std::vector<Tensor> given = tensors_in(arguments);
  return map_tensors(results, [&](const Tensor& result) {
    for (const auto& [stand, real] : std::views::zip(tried, given)) {
      if (!stand.is_same(result)) continue;
      if (real.sizes() != result.sizes()) real.resize_(result.sizes());
      return real;
    }
    return at::empty_strided(result.sizes(), result.strides(), result.options().device(device));
  });
}

void fallback(const c10::OperatorHandle& op, Stack* stack) {
  const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const c10::Device device = common_device(op, arguments);
  const bool needs_values =
      op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  if (needs_values) synchronize();
  const auto copy_on_host = [](const Tensor& tensor) { return on_host(tensor).clone(); };
  const Stack trial =
      needs_values ? map_tensors(arguments, copy_on_host) : map_tensors(arguments, zeros_like_on_host);
  const Stack results = allocate_results(call(op, trial), trial, arguments, device);
  stack->insert(stack->end(), results.begin(), results.end());
  current_stream().submit([op, inputs = map_tensors(arguments, on_host),
                           outputs = map_tensors(results, on_host)] {
    current_stream().launch([op, inputs = with_generator(op, inputs), outputs] {
      for (const auto& [place, value] : std::views::zip(tensors_in(outputs), tensors_in(call(op, inputs)))) {
        if (place.data_ptr() != value.data_ptr()) place.copy_(value);
      }
    });
  });
}

/// Only pinned memory is read or written late.
Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  const Stream::Kernel copy = [from = on_host(source), to = on_host(target)] { to.copy_(from); };
  current_stream().submit([copy] { current_stream().launch(copy); });
  const Tensor& host = source.is_cpu() ? source : target;
  if (host.is_cpu() && !(non_blocking && host.is_pinned())) synchronize();
  return target;
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> type,
                     std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  const c10::DeviceGuard guard(device.value_or(kType));
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(kType), kKeys,
                                           c10::dtype_or_default(type));
}

Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> type, std::optional<at::Layout>,
             std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(device.value_or(kType));
  return at::detail::empty_generic(sizes, c10::GetAllocator(kType), kKeys, c10::dtype_or_default(type),
                                   format);
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the dispatcher fixes this signature.
const Tensor& resize(const Tensor& tensor, c10::IntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  if (tensor.sizes() == sizes) return tensor;
  const Tensor fresh = at::empty(sizes, tensor.options(), format);
  TORCH_CHECK(tensor.numel() == 0 || tensor.numel() == fresh.numel(), "a resize would lose values");
  if (tensor.numel() == 0) tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, fresh.strides());
  return tensor;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

/// The CPU's takes no generator.
std::tuple<Tensor, Tensor> dropout(const Tensor& input, double share, std::optional<bool>) {
  const Tensor mask = at::empty_like(input, at::kBool).bernoulli_(1 - share);
  return {input * mask / (1 - share), mask};
}

void ignore_stream(Tensor&, c10::Stream) {}  // Kernels keep their memory alive.
bool can_take_data(const Tensor&, const Tensor&) { return true; }

}  // namespace

Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(
      tensor.data_ptr(), tensor.sizes(), tensor.strides(), [memory = share_memory(tensor)](void*) {},
      tensor.scalar_type());
}

void register_kernels() {
  using torch::CppFunction;
  using torch::Library;
  static Library aten(Library::IMPL, "aten", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  aten.impl("empty.memory_format", empty)
      .impl("empty_strided", empty_strided)
      .impl("resize_", resize)
      .impl("as_strided", at::native::as_strided_tensorimpl)
      .impl("view", at::native::view)
      .impl("_reshape_alias", at::native::_reshape_alias)
      .impl("_copy_from", copy_from)
      .impl("native_dropout", dropout)
      .impl("record_stream", ignore_stream)
      .impl("_has_compatible_shallow_copy_type", can_take_data);
  for (const char* name : {"convolution", "convolution_backward"}) {
    aten.impl(name, CppFunction::makeFromBoxedFunction<fallback>());
  }
  static Library rest(Library::IMPL, "_", c10::DispatchKey::PrivateUse1, __FILE__, __LINE__);
  rest.fallback(CppFunction::makeFromBoxedFunction<fallback>());
  static Library autocast(Library::IMPL, "_", c10::DispatchKey::AutocastPrivateUse1, __FILE__, __LINE__);
  autocast.fallback(CppFunction::makeFallthrough());
}

}  // namespace stand_in
