#pragma once

#include <algorithm>
#include <cstdint>

#include "dtrain/engine/core/rounding.hpp"

namespace dtrain::engine {

/// Positions in an epoch's order.
struct Share {
  int64_t begin = 0;
  int64_t count = 0;
};

/// Cuts an epoch into global batches, which no setting of the workers changes, and those into rounds of one
/// micro-batch for each rank. Nothing is padded: a rank's share of a round may be short or empty.
struct Batching {
  int64_t samples = 0;
  int64_t global_batch = 1;
  int64_t micro_batch = 1;  ///< At most.
  int ranks = 1;

  int64_t steps() const { return divide_up(samples, global_batch); }

  Share batch(int64_t step) const {
    return {step * global_batch, std::min(global_batch, samples - step * global_batch)};
  }

  int64_t rounds(int64_t step) const { return divide_up(batch(step).count, micro_batch * ranks); }

  /// Lower ranks take the odd samples, so rank 0's share is never empty.
  Share share(int64_t step, int64_t round, int64_t rank) const {
    const int64_t before = round * micro_batch * ranks;
    const int64_t count = std::min(micro_batch * ranks, batch(step).count - before);
    const int64_t even = count / ranks;
    const int64_t odd = count % ranks;
    return {batch(step).begin + before + rank * even + std::min(rank, odd), even + (rank < odd ? 1 : 0)};
  }
};

}  // namespace dtrain::engine
