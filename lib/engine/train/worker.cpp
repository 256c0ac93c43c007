#include "dtrain/engine/train/worker.hpp"

#include <csignal>

#include <torch/version.h>

#include "dtrain/common/environment.hpp"
#include "dtrain/common/text.hpp"
#include "trainer.hpp"

namespace dtrain::engine {
namespace {

constexpr const char* kUsage =
    "usage: dtrain-worker [--check] JOB.yaml [KEY=VALUE...]\n"
    "The training engine. Start it with dtrain launch JOB.yaml, or check a job with dtrain check JOB.yaml.";

using Arguments = std::span<const std::string>;

Job load_job(Arguments arguments) {
  if (arguments.empty() || arguments[0].starts_with('-')) throw UsageError("{}", kUsage);
  return Job::load(arguments[0], {arguments.begin() + 1, arguments.end()});
}

int check(Arguments arguments) {
  const int ranks = std::max(parse_number<int>(variable("WORLD_SIZE")).value_or(1), 1);
  fmt::print("{}", describe_plan(load_job(arguments), ranks));
  return 0;
}

/// Another rank may have had the signal alone.
int stopped_status() { return 128 + (Link::stop_signal() != 0 ? Link::stop_signal() : SIGTERM); }

/// Returns the exit status, having told the launcher of any error.
int reporting(Link& link, const std::function<int()>& work) try {
  return work();
} catch (const UsageError& error) {
  link.report_failure({.message = error.what(), .permanent = true});
  return 2;
} catch (const NotFinite& error) {
  link.report_failure({.message = error.what(), .permanent = true});
  return 1;
} catch (const c10::Error& error) {
  link.report_failure({.message = error.what_without_backtrace(), .traceback = error.what()});
  return 1;
} catch (const std::exception& error) {
  link.report_failure({.message = error.what()});
  return 1;
}

int take_part(Trainer& trainer, Link& link, bool regroups) {
  do {
    try {
      return trainer.run(Placement::from_environment()) ? 0 : stopped_status();
    } catch (const GroupBroken& error) {
      if (Link::stop_signal() != 0) break;
      if (!regroups) throw;
      link.report_failure({error.what()});
    } catch (const Interrupted&) {  // NOLINT(bugprone-empty-catch): the launcher says what comes next.
    }
  } while (link.wait_for_next_attempt());
  trainer.save_alone();
  return stopped_status();
}

int train(Arguments arguments, Link& link) {
  const Job job = load_job(arguments);
  // A sharded job's state dies with any of its workers, so there is nothing to be gained by surviving.
  const bool regroups =
      link.connected() && variable(channel::kRegroupVariable) == "1" && job.parallel.shard == Sharding::kNone;
  Trainer trainer(job, link, regroups);
  if (variable(channel::kSpareVariable) == "1") {
    trainer.warm_up(Placement::from_environment());
    link.announce(regroups);
    if (!link.wait_as_spare()) return stopped_status();
  }
  link.announce(regroups);
  // Here, so that an error is told before the trainer's end cuts off the other ranks and waits for the disk.
  return reporting(link, [&] { return take_part(trainer, link, regroups); });
}

int run(Arguments arguments, Link& link) {
  const std::string first = arguments.empty() ? "" : arguments[0];
  if (first == "--check") return check(arguments.subspan(1));
  if (first == "--version") {
    fmt::print("dtrain-worker {}, LibTorch {}\n", DTRAIN_VERSION, TORCH_VERSION);
  } else if (first == "--help" || first == "-h") {
    fmt::print("{}\n", kUsage);
  } else {
    return train(arguments, link);
  }
  return 0;
}

}  // namespace

void run_worker(int argc, char** argv) {
  Link link;
  const int status =
      reporting(link, [&] { return run(std::vector<std::string>(argv + 1, argv + argc), link); });
  if (status == 0) link.report_exit();
  // Threads that were left behind in Gloo may still be running, so static objects must not be destroyed.
  std::fflush(nullptr);
  std::_Exit(status);
}

}  // namespace dtrain::engine
