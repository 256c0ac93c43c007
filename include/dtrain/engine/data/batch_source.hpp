#pragma once

#include "dtrain/engine/core/tree.hpp"

namespace dtrain::engine {

/// One rank's part of each step's global batch, which depends on the step alone.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  /// One micro-batch for each round of the step, counted from 0 over all epochs. For an empty share it is a
  /// stand-in: one sample that has the right shapes, with `samples` at 0. Throws what the data set threw.
  virtual std::vector<Batch> batches(int64_t step) = 0;
};

}  // namespace dtrain::engine
