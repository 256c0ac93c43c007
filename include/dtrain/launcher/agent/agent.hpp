#pragma once

#include <functional>
#include <map>
#include <optional>

#include "dtrain/launcher/agent/crew.hpp"
#include "dtrain/launcher/agent/health_check.hpp"
#include "dtrain/launcher/job/link.hpp"
#include "dtrain/launcher/runs/control.hpp"

namespace dtrain::agent {

/// This node's part in the job: does what the coordinator says, tells it what happens here, and decides
/// alone only when there is no coordinator to ask.
class Agent {
 public:
  struct Handlers {
    std::function<void(const report::Attempt&)> on_attempt;  ///< One has started or ended.
    /// The workers are gone, and no other node depends on this process.
    std::function<void(rendezvous::Verdict)> on_finished;
  };

  /// `speaks_for_job` is false where another node's launcher shows the job's news on the same console.
  Agent(boost::asio::io_context& io, const options::Settings& settings, output::Console& console,
        runs::Recorder& recorder, bool speaks_for_job, Handlers handlers);

  /// Stops the workers with the signal and leaves the job. A second call kills them.
  void leave(rendezvous::Leave leave);
  void status(bool stacks, std::function<void(runs::Status)> reply);

  Crew& crew() { return crew_; }
  os::Background& disk() { return layout_.disk(); }
  const std::optional<channel::Progress>& progress() const { return progress_; }

 private:
  void on_message(rendezvous::Down message);
  void on_welcome(const rendezvous::Welcome& welcome);
  void on_start(const rendezvous::Start& start);
  void on_survey(const rendezvous::Survey& survey);
  void on_stop(const rendezvous::Stop& stop);
  void on_ended(rendezvous::Ended ended);
  void on_answer(rendezvous::Answer answer);

  void on_crew_change();
  void on_worker_message(const channel::Up& message);
  void observe(int survey = 0);
  report::NodeEvidence evidence(bool in_full);
  void say_ready();
  void record(report::Attempt attempt);
  void note_recovery();

  // Without a coordinator.
  enum class Loss { kEvicted, kCoordinatorDied, kCoordinatorSilent };
  void on_coordinator_lost();
  void on_link_failure(const std::string& reason, bool refused);
  void act_alone();
  void abandon(Loss loss);
  void conclude_alone();
  /// The current attempt, diagnosed from what this node alone has seen.
  report::Attempt own_account();

  void finish(rendezvous::Verdict verdict);
  bool restarts_left() const { return past_.restarts < rules_.max_restarts; }
  void tell(const std::string& news) const;

  boost::asio::io_context& io_;
  const options::Settings& settings_;
  runs::Recorder& recorder_;
  bool speaks_for_job_;
  Handlers handlers_;
  LogLayout layout_;
  Crew crew_;

  rendezvous::Rules rules_;
  rendezvous::Past past_;
  double job_started_ = 0;  ///< On this host's clock.
  std::optional<int> last_node_rank_;
  int coordinator_has_ = 0;  ///< It has the reports of the attempts before this one.

  /// The attempt that this node has joined and not yet seen the end of.
  struct Current {
    rendezvous::Start start;
    rendezvous::Stage reported = rendezvous::Stage::kRunning;
    bool announced = false;
    bool in_doubt = false;  ///< The coordinator is looking into a failure, and wants every change.
    bool stop_told = false;
    std::optional<Loss> abandoned;
  };
  std::optional<Current> current_;
  std::optional<double> troubled_since_;  ///< When the last attempt stopped making headway.

  std::optional<rendezvous::Leave> leave_;
  /// Reached alone; it takes effect once the workers are gone.
  std::optional<rendezvous::Verdict> due_verdict_;
  bool finishing_ = false;
  std::optional<HealthCheck> health_check_;
  std::optional<channel::Progress> progress_;
  std::map<int, std::function<void(std::vector<report::NodeEvidence>)>> queries_;
  int last_query_ = 0;
  os::Timer alone_timer_;
  os::Timer leave_timer_;
  os::Timer news_timer_;
  job::Link link_;
};

}  // namespace dtrain::agent
