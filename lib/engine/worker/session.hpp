#pragma once

// What a worker and a script's fit() share.

#include "dtrain/engine/train/training.hpp"
#include "launcher_channel.hpp"
#include "tensor_pool.hpp"

namespace dtrain::engine {

/// Each step frees what the next allocates again. By default glibc would hand those pages back in between.
void keep_freed_pages();

/// The exit status of a job that was asked to stop.
int stopped_status();

struct Failed {
  channel::Exception exception;
  int status = 1;
};

/// Call it while handling a std::exception.
Failed describe_current_exception();

/// A process's part in a job, through as many attempts as it survives.
class Session {
 public:
  /// Unless it `may_regroup`, it does not outlive a broken attempt.
  Session(const Job& job, LauncherChannel& launcher, bool may_regroup);

  /// Returns false if the job has ended without needing this spare.
  bool wait_as_spare();
  /// Returns the exit status. `round` counts the jobs that this process has run before.
  int train(int round = 0);
  TrainingResult outcome() const { return training_.outcome(); }

 private:
  LauncherChannel& launcher_;
  std::unique_ptr<TensorPool> pool_;
  bool regroups_;
  Training training_;
};

}  // namespace dtrain::engine
