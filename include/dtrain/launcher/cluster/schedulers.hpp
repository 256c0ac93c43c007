#pragma once

// What a scheduler's variables say about the job. They only fill in flags that the user left out.

#include <string>
#include <string_view>
#include <vector>

#include "dtrain/launcher/options/command_line.hpp"

namespace dtrain::cluster {

/// Whether Slurm's variables for a step describe this process. Whatever is started from within a step
/// inherits them, a batch job too, so only the task that this process runs under can tell.
bool is_slurm_task(const os::Environment& environment);

/// For such a task, takes the nodes, this node's rank, the endpoint and the GPUs from Slurm.
/// Throws UsageError if srun started several launchers on a node by mistake.
void apply_slurm(options::CommandLine& line, const os::Environment& environment);

/// In a Kubernetes Indexed Job, the pod's index is its node rank.
void apply_kubernetes(options::CommandLine& line, const os::Environment& environment);

/// The names in a list such as "gpu-[07-09,12],login1". Throws UsageError.
std::vector<std::string> slurm_nodes(std::string_view list);

}  // namespace dtrain::cluster
