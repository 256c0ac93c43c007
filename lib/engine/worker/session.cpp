#include "session.hpp"

#include <malloc.h>

#include <csignal>

#include "dtrain/common/environment.hpp"
#include "dtrain/engine/core/errors.hpp"

namespace dtrain::engine {
namespace {

std::unique_ptr<TensorPool> reuse_memory(const Job& job) {
  if (job.train.on_gpu) return nullptr;
  keep_freed_pages();
  return job.parallel.shards_parameters() ? std::make_unique<TensorPool>() : nullptr;
}

// Sharded state dies with any worker, and comes back from the launcher. Only with sharded parameters does a
// survivor still have the model as it was built, for when the launcher has nothing.
bool should_regroup(const Job& job, const LauncherChannel& launcher) {
  return launcher.connected() && variable(channel::kRegroupVariable) == "1" &&
         (is_replicated(job.parallel.shard) || job.parallel.shards_parameters());
}

}  // namespace

void keep_freed_pages() {
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, -1);
}

// Another rank may have had the signal alone.
int stopped_status() {
  return 128 + (LauncherChannel::stop_signal() != 0 ? LauncherChannel::stop_signal() : SIGTERM);
}

Failed describe_current_exception() try { throw; } catch (const UsageError& error) {
  return {{.message = error.what(), .permanent = true, .failure = channel::Failure::kOwn}, 2};
} catch (const PermanentError& error) {
  return {{.message = error.what(), .permanent = true, .failure = channel::Failure::kOwn}};
} catch (const PeerError& error) {
  return {error.report()};
} catch (const PythonError& error) {
  return {{.message = error.what(), .traceback = error.traceback()}};
} catch (const c10::Error& error) {
  return {{.message = error.what_without_backtrace(), .traceback = error.what()}};
} catch (const std::exception& error) {
  return {{.message = error.what()}};
}

Session::Session(const Job& job, LauncherChannel& launcher, bool may_regroup)
    : launcher_(launcher),
      pool_(reuse_memory(job)),
      regroups_(may_regroup && should_regroup(job, launcher)),
      training_(job, launcher, regroups_) {}

bool Session::wait_as_spare() {
  training_.warm_up(Placement::from_environment().size);
  launcher_.announce(regroups_);
  return launcher_.wait_as_spare();
}

int Session::train(int round) {
  launcher_.announce(regroups_);
  do {
    try {
      Placement placement = Placement::from_environment();
      placement.round = round;
      return training_.run(placement) ? 0 : stopped_status();
    } catch (const GroupBroken& error) {
      if (launcher_.stop_requested()) break;
      if (!regroups_) throw;
      launcher_.report_failure(error.report());
    } catch (const Interrupted&) {  // NOLINT(bugprone-empty-catch): the launcher says what comes next.
    }
  } while (launcher_.wait_for_next_attempt());
  training_.save_alone();
  return stopped_status();
}

}  // namespace dtrain::engine
