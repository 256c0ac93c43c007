#pragma once

#include <functional>
#include <optional>

#include "dtrain/engine/checkpoint/tensor_file.hpp"

namespace dtrain::engine {

/// Holds a copy of the job's state outside the workers, from one attempt to the next. Every rank has one for
/// each attempt. One that has failed keeps nothing more; only Interrupted is ever thrown of its own accord.
class StateClient {
 public:
  virtual ~StateClient() = default;

  /// What this rank has of the last commit of an earlier attempt: all of it on rank 0, or its own pieces. The
  /// tensors last until the next commit. It waits for the other nodes.
  virtual std::optional<TensorFile> restore() = 0;
  /// Whether it is ready for a commit after that step. It does not wait.
  virtual bool is_due(int64_t step) = 0;
  /// On all ranks, after a step for which all were due. Unless it has pieces, only rank 0's `snapshot` need
  /// hold anything.
  virtual void commit(int64_t step, const std::function<TensorFile()>& snapshot) = 0;
};

}  // namespace dtrain::engine
