#include "dtrain/engine/worker/worker.hpp"

#include <future>

#include <torch/version.h>

#include "arguments.hpp"
#include "dtrain/common/environment.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/engine/inference/inference.hpp"
#include "dtrain/engine/torchdistill/import.hpp"
#include "dtrain/engine/train/training.hpp"
#include "launch_memory.hpp"
#include "python_process.hpp"
#include "session.hpp"

namespace dtrain::engine {
namespace {

/// Returns the exit status, having told the launcher of any error.
int reporting(LauncherChannel& launcher, const std::function<int()>& work) try {
  return work();
} catch (const std::exception&) {
  const Failed failed = describe_current_exception();
  launcher.report_failure(failed.exception);
  return failed.status;
}

JobSource source_of(const Arguments& arguments) {
  if (arguments.job.empty() || arguments.command == Arguments::Command::kImport) return {};
  return arguments.command == Arguments::Command::kTrain
             ? launched_source(arguments.job, arguments.overrides)
             : JobSource::read(arguments.job, arguments.overrides);
}

int train(const JobSource& source, LauncherChannel& launcher) {
  const Job job = Job::load(source);
  confirm_launched_identity(job.identity);
  Session participant(job, launcher, /*may_regroup=*/true);
  if (variable(channel::kSpareVariable) == "1" && !participant.wait_as_spare()) return stopped_status();
  return reporting(launcher, [&] { return participant.train(); });
}

int import_torchdistill(const std::filesystem::path& file) {
  const auto imported = torchdistill::import_configuration(JobSource::read(file, {}).text, file);
  fmt::print("{}", imported.job);
  if (imported.gaps.empty()) return 0;
  fmt::print(stderr,
             "dtrain: these could not be carried over. The job lists them as not_imported, and runs once "
             "that is gone:\n  {}\n",
             fmt::join(imported.gaps, "\n  "));
  return 1;
}

int run(const Arguments& arguments, const JobSource& source, LauncherChannel& launcher) {
  switch (arguments.command) {
    case Arguments::Command::kTrain:
      return train(source, launcher);
    case Arguments::Command::kCheck:
      fmt::print("{}", describe_plan(Job::load(source),
                                     std::max(parse_number<int>(variable("WORLD_SIZE")).value_or(1), 1)));
      break;
    case Arguments::Command::kEval:
      if (variable(channel::kSpareVariable) == "1" && !launcher.wait_as_spare()) return stopped_status();
      keep_freed_pages();
      if (const auto score =
              score_weights(source, arguments.weights, Placement::from_environment(), launcher.watch())) {
        for (const std::string& note : score->notes) fmt::print(stderr, "Note: {}\n", note);
        fmt::print("{}\n", arguments.json ? score->json() : score->describe());
      }
      break;
    case Arguments::Command::kPredict:
      keep_freed_pages();
      for (const std::string& note : predict(source, arguments.weights, arguments.inputs, arguments.output)) {
        fmt::print(stderr, "Note: {}\n", note);
      }
      break;
    case Arguments::Command::kImport:
      return import_torchdistill(arguments.job);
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
  // Before the launcher is told of this process, which may yet become another.
  const auto prepared = std::async(std::launch::deferred, [&] {
                          const std::vector<std::string> words(argv + 1, argv + argc);
                          const Arguments arguments = Arguments::parse(words);
                          const JobSource source = source_of(arguments);
                          if (!source.path.empty()) become_python_if_needed(source, words);
                          return std::pair(arguments, source);
                        }).share();
  prepared.wait();

  LauncherChannel launcher;
  const int status =
      reporting(launcher, [&] { return run(prepared.get().first, prepared.get().second, launcher); });
  if (status == 0) launcher.report_exit();
  // Threads that were left behind in Gloo may still be running, so static objects must not be destroyed.
  std::fflush(nullptr);
  std::_Exit(status);
}

}  // namespace dtrain::engine
