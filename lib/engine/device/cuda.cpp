#include <mutex>

#include <ATen/Context.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>

#include "dtrain/engine/device/device.hpp"
#include "graph.hpp"

namespace dtrain::engine {

int gpu_count() { return c10::cuda::device_count(); }

bool wastes_gpus() { return false; }

std::function<void()> capture_graph(const std::function<void()>& work) {
  constexpr int kWarmUps = 3;  // Libraries allocate their workspaces and choose kernels outside the capture.
  auto graph = std::make_shared<at::cuda::CUDAGraph>();
  at::Generator generator = at::globalContext().defaultGenerator(at::kCUDA);
  const at::Tensor random_state = generator.get_state();
  c10::cuda::getCurrentCUDAStream().synchronize();
  const c10::cuda::CUDAStream side = c10::cuda::getStreamFromPool();
  const c10::cuda::CUDAStreamGuard on_side(side);
  for (int i = 0; i < kWarmUps; ++i) work();
  side.synchronize();
  // Thread-local, so that the loader's threads and NCCL's watchdog may go on calling CUDA.
  graph->capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);
  work();
  graph->capture_end();
  // The warm-ups have drawn random numbers, which a run that captured at an earlier step did not.
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(random_state);
  return [graph] { graph->replay(); };
}

}  // namespace dtrain::engine
