#include "dtrain/engine/worker/fit.hpp"

#include <csignal>

#include "session.hpp"

namespace dtrain::engine {
namespace {

/// Puts back the handlers that there were when it was made.
class SavedHandlers {
 public:
  SavedHandlers() {
    for (int number = 1; number < NSIG; ++number) ::sigaction(number, nullptr, &actions_.at(number));
  }
  SavedHandlers(const SavedHandlers&) = delete;
  SavedHandlers& operator=(const SavedHandlers&) = delete;
  ~SavedHandlers() {
    for (int number = 1; number < NSIG; ++number) ::sigaction(number, &actions_.at(number), nullptr);
  }

 private:
  std::array<struct sigaction, NSIG> actions_{};
};

}  // namespace

FitResult fit(const JobSource& source, int round, bool may_regroup) {
  // A new process would start with the script's first job, so only that can regroup or have state kept.
  if (round > 0) ::unsetenv(channel::kRegroupVariable);

  const SavedHandlers handlers;
  auto& launcher = *new LauncherChannel();  // Its threads may outlive the call.
  FitResult result;
  try {
    Job job = Job::load(source);
    job.returns_model = true;
    result.output = job.output;
    Session participant(job, launcher, may_regroup);
    result.status = participant.train(round);
    result.outcome = participant.outcome();
  } catch (const std::exception&) {
    const Failed failed = describe_current_exception();
    result.status = failed.status;
    result.failure = failed.exception;
  }
  launcher.close();
  return result;
}

}  // namespace dtrain::engine
