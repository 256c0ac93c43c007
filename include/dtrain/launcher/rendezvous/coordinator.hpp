#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "dtrain/launcher/rendezvous/live_attempt.hpp"
#include "dtrain/launcher/rendezvous/roster.hpp"
#include "dtrain/launcher/rendezvous/turn.hpp"

namespace dtrain::rendezvous {

/// Decides who is in the job, when an attempt starts and stops, and how the job ends. It has no socket,
/// clock or process: the caller reports events with their times, and then calls advance().
///
/// An attempt starts only once every member of the one before has stopped its workers or been evicted.
class Coordinator {
 public:
  /// `id` is random; it also names the launch, unless its nodes bring a past. `host_node` is the node, if
  /// any, whose process this coordinator lives in, and so cannot outlive.
  explicit Coordinator(std::string id, NodeId host_node = {});
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;

  /// Carries on from an earlier coordinator of the same job, if that came further.
  void adopt(const Past& past, double now);

  /// Anything but a Join is ignored from a node that has not joined.
  void receive(const NodeId& from, Up message, double now);
  /// The node has not been heard for Rules::silence. It may well be alive.
  void fell_silent(const NodeId& node, double now);
  void heard_again(const NodeId& node);
  /// The node's end of its connection was closed, so its launcher is almost surely dead.
  void disconnected(const NodeId& node, double now);

  /// Makes the decisions that are due, and returns what to send, in order.
  std::vector<Delivery> advance(double now);
  /// When to call advance() if no event comes first.
  double deadline() const { return turn_.wake; }

  bool finished() const { return finished_; }
  bool has_verdict() const { return verdict_.has_value(); }
  bool knows(const NodeId& node) { return roster_.find(node) != nullptr; }
  bool empty() const { return roster_.size() == 0; }
  const Rules& rules() const { return rules_; }

 private:
  static constexpr const char* kSpareNotice = "the job has all its nodes; this one waits as a spare";

  void admit(Join join);
  void welcome(Node& node);
  void on_ready(Node& node, Ready ready);

  void decide();
  void drop_absent_nodes();
  bool must_give_up_on(const Node& node);
  void evict(Node& node, const std::string& how);
  void dismiss_leavers();

  void gather();
  bool may_start(size_t ready);
  void wait_for_nodes();
  void start(const std::vector<const Node*>& nodes);

  void supervise();
  /// Whether the live attempt has to end before this node can go.
  bool holds_up(const NodeId& node) const;
  const Node* leaver();
  const Node* newcomer();

  void conclude();
  std::optional<Verdict> judge(const report::Attempt& attempt, const Node* leaver);
  void hold_against(const report::Cause& cause);
  void finish(Verdict verdict);

  int concluded() const { return history_.empty() ? 0 : history_.back().attempt + 1; }
  bool restarts_left() const { return job_.restarts < rules_.max_restarts; }
  bool enough_nodes() const {
    return roster_.count([](auto& node) { return node.usable(); }) >= rules_.min_nodes;
  }
  void notify(std::string text) { turn_.send(roster_.ids(), Notice{std::move(text)}); }

  Turn turn_;
  std::string id_;
  NodeId host_node_;
  Rules rules_;
  Roster roster_;
  Past job_;
  std::optional<double> job_started_;
  std::optional<LiveAttempt> attempt_;
  std::deque<report::Attempt> history_;  ///< The latest attempts, for nodes that join late.
  std::string resize_note_;              ///< Set while a healthy attempt is being stopped for a newcomer.
  std::optional<Leave> stop_request_;
  std::optional<Verdict> verdict_;
  bool finished_ = false;

  /// The wait for an attempt.
  struct Gathering {
    double since = 0;
    double not_before = 0;
    double last_call = 0;  ///< How long to wait for `expected` nodes once there are enough.
    int expected = 0;
    std::optional<double> enough_since;
    double next_notice = 0;
    std::string attendance;
  } gathering_;

  std::optional<double> newcomer_since_;
  int fruitless_attempts_ = 0;
  double next_decision_ = 0;
};

}  // namespace dtrain::rendezvous
