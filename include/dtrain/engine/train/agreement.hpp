#pragma once

// How the ranks of an attempt come to hold the same things, and check that they do. All are collectives.

#include "dtrain/engine/checkpoint/tensor_file.hpp"
#include "dtrain/engine/collectives/group.hpp"
#include "dtrain/engine/config/settings.hpp"

namespace dtrain::engine {

/// Gives every rank the number that each passes in, once all have.
std::vector<int64_t> gather_numbers(int64_t own, Group& group);

/// Gives every rank the file that `source` passes in.
TensorFile hand_over(TensorFile file, int source, at::Device device, Group& group);

/// Returns if all ranks pass the same settings. Otherwise those that differ from rank `reference` throw
/// UsageError, naming the difference, and the others GroupBroken: they could go on without them.
void confirm_same_job(const Settings& settings, int reference, at::Device device, Group& group);

/// Throws UsageError on all ranks if any passes the name of a data file that has changed under it.
void confirm_same_data(const std::filesystem::path& changed, Group& group);

/// Of the tensors' bits, in the order in which they lie in memory.
int64_t checksum_of(const std::map<std::string, Tensor>& tensors);

/// Throws Error on all ranks unless those that pass a checksum of their weights after `step` pass the same.
void confirm_same_weights(std::optional<int64_t> checksum, int64_t step, Group& group);

}  // namespace dtrain::engine
