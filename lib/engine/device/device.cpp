#include "dtrain/engine/device/device.hpp"

#include <mutex>

#include <ATen/Context.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "dtrain/common/error.hpp"
#include "graph.hpp"

namespace dtrain::engine {
namespace {

c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace

at::Device device_for(int local_rank, int gpus) {
  if (gpus == 0) return at::kCPU;
  if (local_rank >= gpus) {
    throw UsageError("local rank {} has no GPU: this node shows {}. Lower --nproc-per-node", local_rank,
                     gpus);
  }
  return {at::kCUDA, static_cast<c10::DeviceIndex>(local_rank)};
}

void use_device(at::Device device) {
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).setDevice(device);
}

void seed_device(at::Device device, uint64_t seed) {
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(seed);
}

Upload::Upload(const Batch& batch, at::Device device) : batch_(batch) {
  if (device.is_cpu()) return;
  // One stream for each loading thread, because the allocator pools memory by stream.
  thread_local const c10::Stream kSide =
      c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
  const c10::StreamGuard on_side(kSide);
  const auto send = [&](const Tensor& leaf) { return leaf.pin_memory().to(device, /*non_blocking=*/true); };
  batch_.input = batch.input.transform(send);
  batch_.target = batch.target.transform(send);
  copied_.emplace(device.type()).record(kSide);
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
  launch_ = capture_graph([&] { results_ = function(inputs_); });
}

const std::vector<Tensor>& Replay::run(const Tree& inputs) const {
  const std::vector<Tensor> recorded = inputs_.leaves();
  const std::vector<Tensor> given = inputs.leaves();
  for (size_t i = 0; i < given.size(); ++i) recorded[i].copy_(given[i]);
  launch_();
  return results_;
}

}  // namespace dtrain::engine
