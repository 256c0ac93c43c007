// libdtrain_cuda.so, the only code that names CUDA or NCCL. It reaches both through LibTorch alone.

#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::ProcessGroupNCCL;
#else  // PyTorch 2.16 has only the new one.
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::nccl2::ProcessGroupNCCL;
#endif

#include "dtrain/engine/device/gpu_runtime.hpp"

namespace dtrain::engine {
namespace {

class Cuda : public GpuRuntime {
 public:
  c10::DeviceType type() const override { return at::kCUDA; }
  int count() const override { return c10::cuda::device_count(); }

  std::optional<std::string> problem() const override {
    try {
      c10::cuda::device_count_ensure_non_zero();
    } catch (const c10::Error& error) {
      if (!error.msg().starts_with("No CUDA GPUs")) return error.msg();
    }
    return std::nullopt;
  }

  std::function<void()> capture(const std::function<void()>& work) const override {
    auto graph = std::make_shared<at::cuda::CUDAGraph>();
    // Thread-local, so that the loader's threads and NCCL's monitor may go on calling CUDA.
    graph->capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
    work();
    graph->capture_end();
    return [graph] { graph->replay(); };
  }

  double peak_over_free_memory(c10::Device device) const override {
    c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(at::kCUDA);
    const int64_t peak = allocator.getDeviceStats(device.index()).allocated_bytes.front().peak;
    return static_cast<double>(peak) / static_cast<double>(allocator.getMemoryInfo(device.index()).first);
  }

  c10::intrusive_ptr<c10d::Backend> connect(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                            c10::Device device) const override {
    // This leaves out PyTorch's watchdog, which after an error holds a lock for a minute and then may end the
    // process. Only Work::wait would block, and the engine never calls it.
    ::setenv("TORCH_NCCL_BLOCKING_WAIT", "1", /*overwrite=*/1);
    // Otherwise a first collective connects, and blocks its caller for as long as a peer is missing.
    ::setenv("NCCL_RUNTIME_CONNECT", "0", /*overwrite=*/0);
    c10::cuda::set_device(device.index());
    // The engine's own streams are of normal priority, so this one is never among them.
    const auto options = NcclBackend::Options::create(/*is_high_priority_stream=*/true);
    options->timeout =
        std::chrono::days(24);  // The engine keeps the time. This is the most that fits an int.
    auto backend = c10::make_intrusive<NcclBackend>(store, rank, size, options);
    backend->eagerConnectSingleDevice(device);
    return backend;
  }
};

}  // namespace

const GpuRuntime* dtrain_make_cuda() { return new Cuda; }

}  // namespace dtrain::engine
