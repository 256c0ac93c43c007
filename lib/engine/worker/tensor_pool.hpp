#pragma once

namespace dtrain::engine {

/// While one lives, the memory of large CPU tensors is kept for the next of the same size, and no more is
/// held than has been in use at one time. glibc's heap would fragment under a sharded job's buffers, which
/// come and go.
class TensorPool {
 public:
  TensorPool();
  TensorPool(const TensorPool&) = delete;
  TensorPool& operator=(const TensorPool&) = delete;
  ~TensorPool();
};

}  // namespace dtrain::engine
