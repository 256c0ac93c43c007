#pragma once

#include <functional>
#include <optional>

#include <c10/core/Event.h>

#include "dtrain/engine/core/tree.hpp"

namespace dtrain::engine {

/// The GPUs that this worker can use.
int gpu_count();

/// GPU `local_rank`, or the CPU if `gpus` is 0. Throws UsageError if there are too few.
at::Device device_for(int local_rank, int gpus);

/// Makes it this thread's device. On a GPU, all threads then share one stream, which is not the default one
/// and so can be captured.
void use_device(at::Device device);

/// Whether kernels on GPUs must give the same bits each time. One that cannot then throws. Returns
/// what held before.
bool require_same_bits(bool required);
/// The name of that kernel, if that is what an error's message is about.
std::optional<std::string> unrepeatable_operation(std::string_view message);

/// Restarts the generator behind dropout.
void seed_device(at::Device device, uint64_t seed);

/// A batch on its way to the device: through pinned memory and a side stream, if that is a GPU.
class Upload {
 public:
  Upload(const Batch& batch, at::Device device);

  /// The batch, safe to use on the calling thread's stream.
  Batch take();

 private:
  Batch batch_;
  std::optional<c10::Event> copied_;
};

/// A tensor on its way to the host, so that the host need not wait for the work that produces it.
class Download {
 public:
  explicit Download(const Tensor& tensor);

  bool arrived() const { return !copied_ || copied_->query(); }
  /// Holds the values once they have arrived.
  const Tensor& tensor() const { return tensor_; }

 private:
  Tensor tensor_;
  std::optional<c10::Event> copied_;
};

/// A function of tensors, recorded once as a graph of GPU kernels and then launched as a whole.
class Replay {
 public:
  using Function = std::function<std::vector<Tensor>(const Tree&)>;

  /// Calls `function` on a copy of `example`, and its kernels do not run. It must have been called before,
  /// so that libraries have chosen their kernels.
  Replay(const Tree& example, const Function& function);

  bool fits(const Tree& inputs) const { return inputs.describe() == shapes_; }
  /// The results are overwritten by the next run.
  const std::vector<Tensor>& run(const Tree& inputs) const;

 private:
  Tree inputs_;
  std::string shapes_;
  std::vector<Tensor> results_;
  std::function<void()> launch_;
};

}  // namespace dtrain::engine
