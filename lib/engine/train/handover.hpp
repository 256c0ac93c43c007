#pragma once

#include "dtrain/engine/checkpoint/tensor_file.hpp"
#include "dtrain/engine/collectives/group.hpp"

namespace dtrain::engine {

/// Gives every rank the number that each passes in, once all have.
std::vector<int64_t> gather_numbers(int64_t own, Group& group);

/// Gives every rank the file that `source` passes in.
TensorFile hand_over(TensorFile file, int source, at::Device device, Group& group);

/// Throws Error unless every rank passes tensors with the same bits.
void confirm_identical(const TensorFile& file, Group& group);

}  // namespace dtrain::engine
