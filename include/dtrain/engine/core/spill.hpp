#pragma once

// Tensors that lie in nameless files under $TMPDIR, or /var/tmp, and not in the worker's memory. With
// parallel.shard: parameters, this is where a whole model is while it is built or written.

#include <thread>

#include <ATen/core/Tensor.h>

namespace dtrain::engine {

/// While one lives, the pages that were touched in such tensors are handed back every few milliseconds.
class SpillEviction {
 public:
  SpillEviction();

 private:
  std::jthread thread_;
};

/// While one lives, every large tensor that is made on the CPU is such a tensor, whoever makes it.
class SpillAllocation {
 public:
  SpillAllocation();
  SpillAllocation(const SpillAllocation&) = delete;
  SpillAllocation& operator=(const SpillAllocation&) = delete;
  ~SpillAllocation();

 private:
  c10::Allocator* before_;
};

/// A contiguous one with the same values, which is the tensor itself if that is one. Throws PermanentError
/// on a full disk.
at::Tensor spilled(const at::Tensor& tensor);

}  // namespace dtrain::engine
