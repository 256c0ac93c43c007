#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "dtrain/launcher/rendezvous/coordinator_outbox.hpp"
#include "dtrain/launcher/rendezvous/roster.hpp"

namespace dtrain::rendezvous {

class LiveAttempt;

/// Decides who is in the job, when an attempt starts and stops, and how the job ends. It has no socket,
/// clock or process: the caller reports events with their times, and then calls advance().
///
/// - An attempt starts only once every member of the one before has stopped its workers or been evicted. That
///   holds across a change of coordinator, since the new one waits out the leases of those that it lacks.
/// - It alone counts restarts, those for an attempt that an earlier coordinator left unfinished included.
/// - It serves one launch. Until its first attempt, it takes on the launch of nodes that bring one.
class Coordinator {
 public:
  struct Setup {
    std::string id;    ///< Random. It also names the launch, unless the nodes bring one.
    NodeId host_node;  ///< The node, if any, whose process it lives in, and so cannot outlive.
    int64_t term = 0;
    std::string address;            ///< Its own, under the etcd backend, which makes it ask for permits.
    bool names_successor = false;   ///< Another node can take over by listening on the same port.
    bool predecessor_gone = false;  ///< So its node need not be waited for.
    /// Another coordinator may have the job, and needs time to announce itself.
    bool may_be_redundant = false;
    bool may_yield = false;  ///< To nodes that it cannot reach, if they could go on and it cannot.
    JobState recorded;       ///< What etcd holds, which counts only if a node of that launch joins.
    std::vector<Ending> endings;
  };

  Coordinator(Setup setup, double now);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;
  ~Coordinator();

  /// Anything but a Join or an Announce is ignored from a node that has not joined.
  void receive(const NodeId& from, Up message, double now);
  /// The node has not been heard for Rules::silence. It may well be alive.
  void fell_silent(const NodeId& node, double now);
  void heard_again(const NodeId& node);
  /// The node's end of its connection was closed, so its launcher is almost surely dead.
  void disconnected(const NodeId& node, double now);

  /// The state that etcd must hold before the next attempt can start, once all else is ready for it.
  const std::optional<JobState>& proposal() const { return proposal_; }
  /// etcd holds this proposal. That is good for one decision.
  void permit(JobState stored) { permit_ = std::move(stored); }
  /// While another may have been elected, it gives up the job rather than order workers to stop.
  void set_in_doubt(bool in_doubt) { in_doubt_ = in_doubt; }
  /// The successor at this address cannot be called there, or something else has the port.
  void reject_successor(const std::string& address);
  /// Gives up the job, to the coordinator at `address` if that is known.
  void step_down(const std::string& address, double now);

  /// Makes the decisions that are due, and returns what to send, in order.
  std::vector<Delivery> advance(double now);
  /// When to call advance() if no event comes first.
  double deadline() const { return out_.wake; }

  bool finished() const { return finished_; }
  /// It has stepped down for others to be elected.
  bool yielded() const { return yielded_; }
  /// Every node has gone from a job that had started.
  bool deserted() const { return roster_.size() == 0 && job_.attempts > 0; }
  /// The other nodes that are connected and being heard.
  int peers_heard() const;
  double last_silence() const { return last_silence_; }
  /// When the running attempt last lost touch with a node that could go on under another coordinator.
  double last_loss() const { return attempt_ ? last_loss_ : -kNever; }
  const std::vector<Ending>& endings() const { return setup_.endings; }
  const Rules& rules() const { return rules_; }

 private:
  static constexpr const char* kSpareNotice = "the job has all its nodes; this one waits as a spare";

  // coordinator_admission.cpp
  void admit(Join join);
  std::string launch_objection(const Join& join);
  std::string newcomer_objection(const Join& join) const;
  void adopt(const JobState& state);
  void welcome(NodeRecord& node);
  void send_welcome(const NodeRecord& node, Welcome::Standing standing);
  void fix_command(const std::vector<const NodeRecord*>& founders);

  // coordinator.cpp
  void on_ready(NodeRecord& node, Ready ready);
  void on_leave(NodeRecord& node, const Leave& leave);
  void decide();
  void drop_absent_nodes();
  bool must_give_up_on(const NodeRecord& node);
  void evict(NodeRecord& node);
  void dismiss_nodes();
  bool in_minority();
  void name_successors(Update& update);
  void publish();
  void finish(Verdict verdict);

  // coordinator_attempts.cpp
  void gather();
  bool regrouped();
  bool may_start(size_t ready);
  void wait_for_nodes();
  JobState next_state(const std::vector<const NodeRecord*>& nodes) const;
  void start(const std::vector<const NodeRecord*>& nodes, const JobState& next);
  void supervise();
  void stop(Stop stop);
  /// Whether the live attempt has to end before this node can go.
  bool holds_up(const NodeId& node) const;
  const NodeRecord* newcomer();
  void conclude();
  void judge(const std::optional<report::Cause>& cause);
  std::set<NodeId> failed_newcomers(const report::Cause& cause) const;
  bool turns_away(const std::set<NodeId>& newcomers, const report::Cause& cause);
  void set_aside_faulty(const report::Diagnosis& diagnosis);
  void hold_against(const report::Cause& cause);

  int members_expected() const { return job_.nodes - (job_.host_trains && setup_.predecessor_gone ? 1 : 0); }
  int concluded() const { return history_.empty() ? 0 : history_.back().attempt + 1; }
  bool restarts_left() const { return job_.restarts_left(rules_); }
  int usable_nodes() const { return roster_.count(&NodeRecord::usable); }
  bool enough_nodes() const { return usable_nodes() >= rules_.min_nodes; }
  double job_seconds() const { return out_.now - job_started_.value_or(out_.now); }
  void notify(std::string text) { out_.send(roster_.ids(), Notice{std::move(text)}); }

  CoordinatorOutbox out_;
  Setup setup_;
  double created_at_;
  Rules rules_;
  Roster roster_;
  JobState job_;
  Update published_;
  NodeId successor_;
  std::optional<double> job_started_;
  std::map<int, CommandDigest> commands_by_rank_;  ///< Of a static job.
  int attempts_elsewhere_ = 0;                     ///< The most that any node has seen start.
  bool has_started_ = false;                       ///< This coordinator has started an attempt.
  bool finished_ = false;
  bool yielded_ = false;

  std::unique_ptr<LiveAttempt> attempt_;
  enum class StopReason { kFailure, kLeave, kNewcomer } stop_reason_ = StopReason::kFailure;
  std::string stop_note_;
  /// The first node that cannot go until the live attempt has ended. It may be killed before then.
  struct Departure {
    Leave leave;
    std::string note;
    double time = 0;
  };
  std::optional<Departure> departure_;
  std::deque<report::Attempt> history_;  ///< The latest attempts, for nodes that join late.
  std::optional<Leave> stop_request_;
  double last_silence_ = -kNever;
  double last_loss_ = -kNever;
  bool in_doubt_ = false;

  /// The wait for an attempt.
  struct NodeWait {
    double since = 0;
    double not_before = 0;
    std::optional<double> enough_since;
    double next_notice = 0;
    std::string join_status;
  } node_wait_;
  std::optional<JobState> proposal_;
  std::optional<JobState> permit_;

  std::optional<double> newcomer_since_;
  int fruitless_attempts_ = 0;
  double next_decision_ = 0;
};

}  // namespace dtrain::rendezvous
