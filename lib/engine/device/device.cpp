#include "dtrain/engine/device/device.hpp"

#include <mutex>

#include <ATen/Context.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "dtrain/common/error.hpp"
#include "dtrain/engine/device/gpu_runtime.hpp"

namespace dtrain::engine {
namespace {

c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

struct Streams {
  c10::Stream compute;
  c10::Stream upload;
};

/// LibTorch hands out a few streams in turn, and pools memory by stream, so these are taken only once.
const Streams& streams_of(at::Device device) {
  const c10::impl::VirtualGuardImpl gpu(device.type());
  static const Streams kStreams{gpu.getStreamFromGlobalPool(device), gpu.getStreamFromGlobalPool(device)};
  TORCH_CHECK(kStreams.compute.device() == device, "a worker cannot move to another GPU");
  return kStreams;
}

}  // namespace

int gpu_count() { return gpu_runtime() ? gpu_runtime()->count() : 0; }

at::Device device_for(int local_rank, int gpus) {
  if (gpus == 0) return at::kCPU;
  if (local_rank >= gpus) {
    throw UsageError("local rank {} has no GPU: this node shows {}. Lower --nproc-per-node", local_rank,
                     gpus);
  }
  return {gpu_runtime()->type(), static_cast<c10::DeviceIndex>(local_rank)};
}

void use_device(at::Device device) {
  if (device.is_cpu()) return;
  const c10::impl::VirtualGuardImpl gpu(device.type());
  gpu.setDevice(device);
  gpu.exchangeStream(streams_of(device).compute);
}

bool require_same_bits(bool required) {
  const bool before = at::globalContext().deterministicAlgorithms();
  at::globalContext().setDeterministicAlgorithms(required, /*warn_only=*/false);
  at::globalContext().setDeterministicFillUninitializedMemory(false);
  return before;
}

std::optional<std::string> unrepeatable_operation(std::string_view message) {
  const size_t end = message.find(" does not have a deterministic implementation");
  if (end == std::string_view::npos) return std::nullopt;
  const size_t begin = message.rfind(": ", end);  // A loss puts its own place first.
  return std::string(message.substr(0, end).substr(begin == std::string_view::npos ? 0 : begin + 2));
}

void seed_device(at::Device device, uint64_t seed) {
  if (!device.is_cpu()) seed_device(at::kCPU, seed);  // A model may draw there too, as for dropping layers.
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed);
}

Upload::Upload(const Batch& batch, at::Device device) : batch_(batch) {
  if (device.is_cpu()) return;
  const c10::Stream side = streams_of(device).upload;
  const c10::StreamGuard on_side(side);
  const auto send = [&](const Tensor& leaf) { return leaf.pin_memory().to(device, /*non_blocking=*/true); };
  batch_.input = batch.input.transform(send);
  batch_.target = batch.target.transform(send);
  copied_.emplace(device.type()).record(side);
}

Batch Upload::take() {
  if (copied_) {
    const c10::Stream consumer = current_stream(copied_->device());
    copied_->block(consumer);
    for (const Tensor& leaf : Tree(Tree::List{batch_.input, batch_.target}).leaves()) {
      leaf.record_stream(consumer);
    }
  }
  return std::move(batch_);
}

Download::Download(const Tensor& tensor) : tensor_(tensor.to(at::kCPU, /*non_blocking=*/true)) {
  if (!tensor.is_cpu()) copied_.emplace(tensor.device().type()).record(current_stream(tensor.device()));
}

Replay::Replay(const Tree& example, const Function& function)
    : inputs_(example.transform([](const Tensor& leaf) { return leaf.clone(); })),
      shapes_(example.describe()) {
  launch_ = gpu_runtime()->capture([&] { results_ = function(inputs_); });
}

const std::vector<Tensor>& Replay::run(const Tree& inputs) const {
  const std::vector<Tensor> recorded = inputs_.leaves();
  const std::vector<Tensor> given = inputs.leaves();
  for (size_t i = 0; i < given.size(); ++i) recorded[i].copy_(given[i]);
  launch_();
  return results_;
}

}  // namespace dtrain::engine
