#include "dtrain/engine/worker/worker.hpp"

#include <malloc.h>

#include <csignal>

#include <torch/version.h>

#include "arguments.hpp"
#include "dtrain/common/environment.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/engine/core/errors.hpp"
#include "dtrain/engine/inference/inference.hpp"
#include "dtrain/engine/train/training.hpp"
#include "launch_memory.hpp"
#include "launcher_channel.hpp"

namespace dtrain::engine {
namespace {

using channel::Failure;

// Each step frees what the next allocates again. By default glibc would hand those pages back in between.
void keep_freed_pages() {
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, -1);
}

/// Another rank may have had the signal alone.
int stopped_status() {
  return 128 + (LauncherChannel::stop_signal() != 0 ? LauncherChannel::stop_signal() : SIGTERM);
}

/// Returns the exit status, having told the launcher of any error.
int reporting(LauncherChannel& launcher, const std::function<int()>& work) try {
  return work();
} catch (const UsageError& error) {
  launcher.report_failure({.message = error.what(), .permanent = true, .failure = Failure::kOwn});
  return 2;
} catch (const PermanentError& error) {
  launcher.report_failure({.message = error.what(), .permanent = true, .failure = Failure::kOwn});
  return 1;
} catch (const PeerError& error) {
  launcher.report_failure(error.report());
  return 1;
} catch (const c10::Error& error) {
  launcher.report_failure({.message = error.what_without_backtrace(), .traceback = error.what()});
  return 1;
} catch (const std::exception& error) {
  launcher.report_failure({.message = error.what()});
  return 1;
}

int take_part(Training& training, LauncherChannel& launcher, bool regroups) {
  do {
    try {
      return training.run(Placement::from_environment()) ? 0 : stopped_status();
    } catch (const GroupBroken& error) {
      if (launcher.stop_requested()) break;
      if (!regroups) throw;
      launcher.report_failure(error.report());
    } catch (const Interrupted&) {  // NOLINT(bugprone-empty-catch): the launcher says what comes next.
    }
  } while (launcher.wait_for_next_attempt());
  training.save_alone();
  return stopped_status();
}

int train(const Arguments& arguments, LauncherChannel& launcher) {
  const Job job = Job::load(launched_source(arguments.job, arguments.overrides));
  confirm_launched_identity(job.identity);
  if (!job.train.on_gpu) keep_freed_pages();
  // A sharded job's state dies with any of its workers, so there is nothing to be gained by surviving.
  const bool regroups =
      launcher.connected() && variable(channel::kRegroupVariable) == "1" && is_replicated(job.parallel.shard);
  Training training(job, launcher, regroups);
  if (variable(channel::kSpareVariable) == "1") {
    training.warm_up(Placement::from_environment().size);
    launcher.announce(regroups);
    if (!launcher.wait_as_spare()) return stopped_status();
  }
  launcher.announce(regroups);
  return reporting(launcher, [&] { return take_part(training, launcher, regroups); });
}

int run(const Arguments& arguments, LauncherChannel& launcher) {
  const auto source = [&] { return JobSource::read(arguments.job, arguments.overrides); };
  switch (arguments.command) {
    case Arguments::Command::kTrain:
      return train(arguments, launcher);
    case Arguments::Command::kCheck:
      fmt::print("{}", describe_plan(Job::load(source()),
                                     std::max(parse_number<int>(variable("WORLD_SIZE")).value_or(1), 1)));
      break;
    case Arguments::Command::kEval:
      if (variable(channel::kSpareVariable) == "1" && !launcher.wait_as_spare()) return stopped_status();
      keep_freed_pages();
      if (const auto score =
              score_weights(source(), arguments.weights, Placement::from_environment(), launcher.watch())) {
        for (const std::string& note : score->notes) fmt::print(stderr, "Note: {}\n", note);
        fmt::print("{}\n", arguments.json ? score->json() : score->describe());
      }
      break;
    case Arguments::Command::kPredict:
      keep_freed_pages();
      for (const std::string& note :
           predict(source(), arguments.weights, arguments.inputs, arguments.output)) {
        fmt::print(stderr, "Note: {}\n", note);
      }
      break;
    case Arguments::Command::kHelp:
      fmt::print("{}\n", kUsage);
      break;
    case Arguments::Command::kVersion:
      fmt::print("dtrain-worker {}, LibTorch {}\n", DTRAIN_VERSION, TORCH_VERSION);
      break;
  }
  return 0;
}

}  // namespace

void run_worker(int argc, char** argv) {
  LauncherChannel launcher;
  const int status = reporting(launcher, [&] {
    return run(Arguments::parse(std::vector<std::string>(argv + 1, argv + argc)), launcher);
  });
  if (status == 0) launcher.report_exit();
  // Threads that were left behind in Gloo may still be running, so static objects must not be destroyed.
  std::fflush(nullptr);
  std::_Exit(status);
}

}  // namespace dtrain::engine
