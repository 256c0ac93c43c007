#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "dtrain/launcher/os/host.hpp"

namespace dtrain::sweep {

struct NodeResources {
  std::string name;               ///< Slurm's; empty for this host, which needs no srun.
  std::vector<std::string> gpus;  ///< As CUDA_VISIBLE_DEVICES names them.
  std::vector<int> cpus;
  int usable_cpus = 1;  ///< Fewer than those under a quota.
};

/// What one trial at a time has to itself.
struct TrialSlot {
  std::string node;
  std::vector<std::string> gpus;
  std::vector<int> cpus;  ///< Empty if it is not bound.
  int threads = 1;        ///< For each of its workers.
};

/// Those of the Slurm allocation that this process is in, or else this host. Throws Error.
std::vector<NodeResources> find_nodes(const os::Environment& environment);

/// Gives each of a trial's `workers` a GPU, or without any a CPU. `count` is by default as many as fit. More
/// share devices, and fewer have more CPUs. Throws UsageError.
std::vector<TrialSlot> divide(std::span<const NodeResources> nodes, int workers, std::optional<int> count,
                              int trials);

/// What starts this dtrain on a node.
std::vector<std::string> dtrain_on(const std::string& node);

}  // namespace dtrain::sweep
