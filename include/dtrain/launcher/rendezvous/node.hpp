#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "dtrain/launcher/rendezvous/actions.hpp"

namespace dtrain::rendezvous {

inline constexpr const char* kOthersNotTold =
    "only this node has stopped, since it could not reach the coordinator. Stop the job on another node too.";

/// A node's part in the job: does what the coordinator says, tells it what happens here, and decides alone
/// only when there is none to ask. It has no socket, clock or process.
///
/// Events only change what it knows. advance() then gives the workers the one order that all of that calls
/// for, so an order that a later message has overtaken is never carried out.
///
/// A stop signal lets a worker write a checkpoint, which must not replace a later attempt's. So workers are
/// started or signalled only while the node knows that it has not been superseded. In doubt they are
/// suspended, and once superseded they are killed.
class Node {
 public:
  struct Setup {
    Join join;
    double shutdown_timeout = 30;
    bool checks_health = false;
    /// What is known of the workers now. `in_full` adds what only a failure's diagnosis needs.
    std::function<report::NodeEvidence(bool in_full)> evidence;
  };
  struct WorkerStatus {
    WorkerPhase phase = WorkerPhase::kRunning;
    bool all_started = false;
    bool any_failed = false;
  };

  Node(Outbox& out, Setup setup);

  // From the host.

  /// Stops the workers with the signal and leaves the job. A second call kills them.
  void leave(Leave leave);
  void on_workers(WorkerStatus status);
  /// The samples are in the evidence only during this call.
  void on_sampled(int survey) { observe(survey); }
  /// With how the check failed, or nothing.
  void on_health(std::string failure);
  void on_dismissed();
  /// What this class has no part in, such as a Query. It is lost if there is no coordinator to hear.
  void pass_on(Up message) { send(std::move(message)); }

  // From the link.

  void receive(Down message);
  /// It cannot be evicted for silence before this time.
  void set_lease(double until) { lease_until_ = until; }
  /// Whether a coordinator has welcomed it and is being heard.
  void set_connected(bool connected);
  /// The coordinator is gone for good. `in_doubt` if an attempt may have started without this node.
  void lose_coordinator(const std::string& where, bool in_doubt, std::optional<report::Cause> cause = {});
  /// After the loss of a coordinator that no other can follow. `in_doubt` if this node may have missed its
  /// last decisions, and so must not speak for the job.
  void end_job_alone(bool in_doubt);
  /// There is no job to be part of. `superseded` if one goes on without it.
  void give_up(Verdict verdict, bool superseded);

  void advance();
  /// What it has said to the coordinator since the last call.
  std::vector<Up> take_messages() { return std::exchange(messages_, {}); }

  /// With which to open a connection now.
  Join join() const;
  const NodeId& id() const { return setup_.join.node; }
  const std::string& obstacle() const { return setup_.join.obstacle; }
  const Rules& rules() const { return rules_; }
  const Update& update() const { return update_; }
  const JobState& job() const { return update_.job; }
  bool connected() const { return connected_; }
  /// Its workers are at work, and none has failed.
  bool trains() const { return attempt_ && attempt_->order == Order::kRun && !attempt_->workers.any_failed; }
  /// It has been told to stop twice.
  bool in_a_hurry() const { return killed_at_ != kNever; }
  /// The attempt that it has a part in.
  const Start* start() const { return attempt_ ? &attempt_->start : nullptr; }
  /// How it will exit, once that is settled.
  const std::optional<Verdict>& verdict() const { return verdict_; }
  /// The job's end, if this node knows of it and the record may not have it.
  const std::optional<Ending>& unrecorded() const { return unrecorded_; }
  /// It has a verdict, and no process left.
  bool done() const { return phase_ == Phase::kDone; }

 private:
  enum class Phase { kTakingPart, kDismissing, kDone };
  /// What the workers were last told. None is taken back, except a suspension.
  enum class Order { kNone, kRun, kSuspend, kStop, kKill };
  /// Why this node has to conclude an attempt by itself.
  enum class Loss { kEvicted, kCoordinatorGone, kCoordinatorSilent };

  struct Attempt {
    Start start;
    Order order = Order::kNone;
    WorkerStatus workers;
    double failed_at = kNever;
    WorkerPhase reported = WorkerPhase::kRunning;
    bool announced = false;
    bool watched = false;  ///< The coordinator is looking into a failure, and wants every change.
    std::optional<Stop> stop;
    double announce_stop_at = kNever;

    std::optional<Loss> loss;
    std::string coordinator;             ///< Where the lost one was.
    std::optional<report::Cause> cause;  ///< As that one last saw it.
    bool vouched_for = false;            ///< Its loss was orderly, or was seen within the lease.
    bool uncertain = false;  ///< No coordinator will ever be able to tell whether it was superseded.
    bool superseded = false;
    bool concluded = false;
  };

  // node.cpp
  void on_welcome(Welcome welcome);
  void on_update(Update update);
  void on_start(Start start);
  void on_survey(const Survey& survey);
  void on_stop(Stop stop);
  void on_ended(Ended ended);
  void on_ending(const Ending& ending);
  void observe(int survey = 0);
  report::NodeEvidence evidence(bool in_full) const;
  void say_ready();
  void send(Up message);

  // node_decisions.cpp
  void decide_alone();
  bool may_be_superseded();
  Order order_due();
  void give(Order order);
  void announce_start();
  void abandon(Loss loss);
  void conclude_alone();

  bool has_workers() const { return attempt_ && attempt_->workers.phase != WorkerPhase::kStopped; }

  Outbox& out_;
  Setup setup_;
  Rules rules_;
  Update update_;
  double job_started_ = 0;  ///< On this host's clock.
  bool connected_ = false;
  double cut_off_at_ = -kNever;
  double lease_until_ = -kNever;
  std::vector<Up> messages_;

  std::optional<Attempt> attempt_;
  std::optional<int> last_attempt_;
  int last_node_rank_ = 0;
  std::optional<report::Attempt> last_report_;
  int coordinator_has_ = 0;  ///< It has the reports of the attempts before this one.
  enum class Readiness { kNotAsked, kAsked, kChecking } readiness_ = Readiness::kNotAsked;

  std::optional<Leave> leave_;
  double left_at_ = kNever;
  double killed_at_ = kNever;  ///< When it was told to stop a second time.
  std::optional<Verdict> verdict_;
  bool exit_code_from_cause_ = false;
  std::optional<Ending> unrecorded_;
  Phase phase_ = Phase::kTakingPart;
};

}  // namespace dtrain::rendezvous
