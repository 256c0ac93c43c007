#pragma once

#include <functional>
#include <map>
#include <optional>

#include "dtrain/launcher/job/link_tester.hpp"
#include "dtrain/launcher/job/network_driver.hpp"
#include "dtrain/launcher/rendezvous/participant.hpp"
#include "dtrain/launcher/runs/control.hpp"
#include "progress_tracker.hpp"
#include "quiet_clock.hpp"
#include "shell_command.hpp"
#include "worker_group.hpp"

namespace dtrain::agent {

/// Ties a rendezvous::Participant, which makes all of this node's decisions, to the clock, the workers, the
/// network and the run's record.
class Agent {
 public:
  struct Handlers {
    std::function<void(const report::Attempt&)> on_attempt;  ///< One has started or ended.
    std::function<void(const rendezvous::LongWait&)> on_long_wait;
    std::function<void(const std::vector<report::Straggler>&)> on_stragglers;  ///< Each comes once.
    std::function<void(int attempt, const channel::Scores&)> on_scores;        ///< Those of rank 0.
    std::function<void()> on_standing_by;  ///< The job runs, and has no place for this node yet.
    /// The workers are gone, and no other node depends on this process.
    std::function<void(rendezvous::Verdict)> on_finished;
  };

  /// `speaks_for_job` is false where another node's launcher shows the job's news on the same console.
  Agent(boost::asio::io_context& io, const options::Settings& settings, output::Console& console,
        runs::RunRecorder& recorder, bool speaks_for_job, Handlers handlers);

  /// Stops the workers with the signal and leaves the job. A second call kills them.
  void leave(rendezvous::Leave leave);
  void status(const runs::StatusRequest& request, std::function<void(runs::Status)> reply);

  WorkerGroup& worker_group() { return worker_group_; }
  os::Background& disk() { return layout_.disk(); }
  const ProgressTracker& tracker() const { return tracker_; }
  /// The latest attempt whose workers were started here.
  const std::optional<rendezvous::Start>& last_start() const { return last_start_; }
  /// This node's workers, if it has a part in the running attempt.
  std::vector<report::NodeEvidence> own_evidence();

 private:
  struct Written {
    uint64_t output_bytes = 0;
    uint64_t all_bytes = 0;
  };

  /// For reporting an event. The participant is advanced once the loop has no more of them.
  rendezvous::Node& node();
  rendezvous::CoordinatorLink& link();
  void schedule();
  void advance();
  void perform(rendezvous::NodeAction action);

  void start_workers(const rendezvous::Start& start);
  void on_worker_group_change();
  void on_worker_message(Worker& worker, const channel::Up& message);
  void note_progress();
  void check_quiet(Written before, bool was_quiet);
  void check_health();
  void cancel_health_check();
  void run_health_command();
  void open_port();
  void record(report::Attempt attempt);
  void note_trouble();
  void note_recovery(bool has_stepped);
  int attempt() const { return last_start_ ? last_start_->attempt : -1; }

  boost::asio::io_context& io_;
  const options::Settings& settings_;
  runs::RunRecorder& recorder_;
  bool speaks_for_job_;
  Handlers handlers_;
  LogLayout layout_;
  WorkerGroup worker_group_;
  ProgressTracker tracker_;
  rendezvous::Participant participant_;
  job::NetworkDriver network_;
  os::Timer timer_;
  QuietClock quiet_;
  os::Timer quiet_timer_;
  double quiet_checked_ = 0;
  bool scheduled_ = false;

  std::optional<rendezvous::Start> last_start_;
  job::Route route_;
  std::optional<ShellCommand> health_check_;
  std::optional<job::LinkTester> link_tester_;
  std::optional<double> troubled_since_;    ///< When the last attempt stopped making headway.
  std::optional<double> recovering_since_;  ///< The same, from this attempt's start until its first step.
  std::map<int, std::function<void(rendezvous::Answer)>> queries_;
  int last_query_ = 0;
};

}  // namespace dtrain::agent
