#pragma once

#include <list>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "dtrain/launcher/rendezvous/roster.hpp"
#include "link_test.hpp"
#include "straggler_detector.hpp"

namespace dtrain::rendezvous {

/// One attempt from its Start to its Ended: gathers the members' evidence, and says when there is enough
/// of it to stop them.
class LiveAttempt {
 public:
  /// Sends each of `nodes` its Start. `job` counts this attempt. `out` must outlive this object.
  LiveAttempt(CoordinatorOutbox& out, Rules rules, const JobState& job,
              const std::vector<const NodeRecord*>& nodes, NodeId host_node);

  bool has(const NodeId& node) const { return index_.contains(node); }
  /// It is a member whose workers have not all succeeded.
  bool needs(const NodeId& node) const;
  size_t size() const { return members_.size(); }
  /// It has all the nodes that the job can take.
  bool full() const { return std::cmp_equal(index_.size(), rules_.max_nodes); }
  bool all_succeeded() const { return succeeded_ == size(); }
  bool any_succeeded() const { return succeeded_ > 0; }
  bool failing() const { return failures_ > 0; }
  bool stopping() const { return stop_.has_value(); }
  /// Whether it can be concluded. If its failure is unexplained once all have stopped, the links between its
  /// members are tested first.
  bool over();
  /// Once it is over: whether every rank succeeded, even if one gave cause for a Stop on the way.
  bool ended_well() const;

  void observe(const NodeId& node, Observed observed);
  void stalled(const Stalled& stalled);
  void note_quiet(const NodeId& node, const Quiet& quiet);
  void tell_straggler_detector(const NodeId& node, auto news) {
    if (has(node) && !stopping()) straggler_detector_->receive(index_.at(node), std::move(news));
  }
  void query(const NodeId& asker, const Query& query);
  LinkTest* link_test() { return link_test_ ? &*link_test_ : nullptr; }
  /// Repeats what a member may have missed while it was cut off.
  void remind(const NodeId& node);
  void note_leave(const NodeId& node, const Leave& leave);
  /// Takes a member out. Unless it was done, `how` becomes evidence.
  void lose(const NodeRecord& node, const std::string& how);

  /// Closes the surveys that are due. Returns a diagnosis once a failure calls for stopping.
  std::optional<report::Diagnosis> examine();
  void stop(Stop stop);

  /// Whether training got anywhere.
  bool progressed() const;
  /// The members that hold these ranks.
  std::set<NodeId> nodes_holding(const std::vector<int>& ranks) const;
  /// It had no part in the attempt before, or is on trial.
  bool is_newcomer(const NodeId& node) const { return newcomers_.contains(node); }
  /// The members that the test of the links has named.
  const std::map<NodeId, std::string>& cut_off() const { return links_.cut_off; }
  const report::Evidence& evidence() const { return evidence_; }
  report::Attempt conclude();

 private:
  struct Member {
    NodeId node;
    Start start;
    bool succeeded = false;
    bool stopped = false;
    Quiet quiet;
  };
  enum class Purpose { kFailure, kHangWarning, kHangTimeout, kStallWarning, kStallTimeout, kQuery };
  struct OpenSurvey {
    Survey survey;
    Purpose purpose = Purpose::kQuery;
    double deadline = 0;
    std::set<size_t> awaited;
    report::Evidence evidence;  ///< Unless the survey's samples are kept.
    NodeId asker;
    int query = 0;
  };

  std::vector<NodeId> present() const;
  OpenSurvey& open_survey(Purpose purpose, bool sample);
  void close_survey(OpenSurvey& open);
  bool heard_enough(report::Confidence confidence, size_t failures);
  void begin_link_test();

  CoordinatorOutbox& out_;
  Rules rules_;
  NodeId host_node_;
  report::Attempt record_;
  double started_;
  std::vector<Member> members_;  ///< By node rank, as is evidence_.nodes.
  std::unordered_map<NodeId, size_t> index_;
  std::set<NodeId> newcomers_;
  size_t succeeded_ = 0;
  report::Evidence evidence_;
  bool progressed_ = false;  ///< Kept for when the evidence has gone into the report.
  std::optional<Stop> stop_;
  std::optional<LinkTest> link_test_;
  LinkTest::Findings links_;
  std::optional<StragglerDetector> straggler_detector_;

  std::list<OpenSurvey> surveys_;
  int last_survey_ = 0;
  std::set<Purpose> surveyed_for_;
  double longest_wait_ = 0;
  double stall_seconds_ = 0;
  double next_stall_check_ = 0;
  struct Warning {
    std::optional<report::Cause> cause;
    double given = 0;
    double confirmed = 0;  ///< When a rank last said that it is in that same wait.
  } warning_;

  size_t failures_ = 0;
  double first_failure_ = 0;
  double last_failure_ = 0;
  double explained_at_ = kNever;  ///< Since when a rank's own fault is known.
  double stopped_at_ = kNever;    ///< When it was stopped for a failure.
};

}  // namespace dtrain::rendezvous
