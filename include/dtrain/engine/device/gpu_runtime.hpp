#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace dtrain::engine {

/// What the engine needs of a make of GPU, beyond what LibTorch offers for any device.
class GpuRuntime {
 public:
  virtual ~GpuRuntime() = default;

  virtual c10::DeviceType type() const = 0;
  virtual int count() const = 0;
  /// What is wrong if `count` is 0 for another reason than that no GPU is visible, such as an old driver.
  virtual std::optional<std::string> problem() const { return std::nullopt; }

  /// Records the kernels that `work` launches on this thread's stream without running them, and returns a
  /// function that launches them all.
  virtual std::function<void()> capture(const std::function<void()>& work) const = 0;

  /// The most memory that this process's tensors have taken there at once, over what is free now.
  virtual double peak_over_free_memory(c10::Device device) const = 0;

  /// A connected communicator, with no thread of its own that reacts to errors. It waits for all the ranks.
  virtual c10::intrusive_ptr<c10d::Backend> connect(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                                    int size, c10::Device device) const = 0;
};

/// CUDA's, or null where it cannot be loaded. A program may put another here before it reads a job.
std::unique_ptr<const GpuRuntime>& gpu_runtime();

/// Why no GPU can be used although the host has NVIDIA's driver, and the remedy.
std::optional<std::string> why_no_gpu();

/// The one entry of libdtrain_cuda.so. The caller owns the result.
extern "C" const GpuRuntime* dtrain_make_cuda();

}  // namespace dtrain::engine
