#pragma once

// What a worker and a script's fit() share.

#include "dtrain/engine/train/training.hpp"
#include "launcher_channel.hpp"
#include "tensor_pool.hpp"

namespace dtrain::engine {

/// Each step frees what the next allocates again. By default glibc would hand those pages back in between.
void keep_freed_pages();

/// The same for a job that is about to train, which should last as long as the result.
std::unique_ptr<TensorPool> reuse_memory(const Job& job);

/// The exit status of a job that was asked to stop.
int stopped_status();

struct Failed {
  channel::Exception exception;
  int status = 1;
};

/// Call it while handling a std::exception.
Failed describe_current_exception();

/// Whether this worker should outlive a broken attempt.
bool should_regroup(const Job& job, const LauncherChannel& launcher);

/// Trains through as many attempts as it survives, and returns the exit status. `round` counts the jobs that
/// this process has run before.
int take_part(Training& training, LauncherChannel& launcher, bool regroups, int round = 0);

}  // namespace dtrain::engine
