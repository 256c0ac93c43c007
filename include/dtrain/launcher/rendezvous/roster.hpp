#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "dtrain/launcher/rendezvous/messages.hpp"

namespace dtrain::rendezvous {

/// The coordinator's view of one node.
struct NodeRecord {
  enum class Activity {
    kBusy,       ///< It may have workers that belong to no running attempt.
    kPreparing,  ///< It has yet to say Ready.
    kReady,
  };

  Join join;
  size_t seniority = 0;
  std::optional<int> last_rank;
  std::optional<double> silent_since;
  std::optional<double> closed_since;  ///< Its connection was closed from the other side.
  Activity activity = Activity::kPreparing;
  std::optional<Leave> leave;
  std::optional<Verdict> dismissal;  ///< How it exits, once it has been told to stop or is turned away.
  std::string unhealthy;
  bool on_trial = false;    ///< Its workers failed as soon as it had joined, and have made no progress since.
  bool port_unfit = false;  ///< It is the last choice as a successor.
  std::string suspicion;    ///< Why it is used only when the job cannot do without it.

  const NodeId& id() const { return join.node; }
  bool ready() const { return activity == Activity::kReady; }
  bool was_member() const { return last_rank.has_value(); }
  bool reachable() const { return !silent_since && !closed_since; }
  /// It could take part in the next attempt, once it is ready.
  bool usable() const { return reachable() && !dismissal && unhealthy.empty(); }
  bool suspect() const { return !suspicion.empty(); }
};

/// The nodes that have joined, and which of them an attempt should use.
class Roster {
 public:
  /// Why a node that is not yet listed may not join; empty if it may.
  std::string objection(const Rules& rules, const Join& join) const;
  /// The listed node that asked for the same rank.
  const NodeRecord* rival_of(const Join& join) const;

  NodeRecord& add(Join join);
  void remove(const NodeId& id);
  NodeRecord* find(const NodeId& id);
  bool contains(const NodeId& id) const { return nodes_.contains(id); }

  auto begin() { return nodes_.begin(); }
  auto end() { return nodes_.end(); }
  size_t size() const { return nodes_.size(); }
  std::vector<NodeId> ids() const;

  template <typename Predicate>
  int count(Predicate predicate) const {
    int total = 0;
    for (const auto& [id, node] : nodes_) total += std::invoke(predicate, node) ? 1 : 0;
    return total;
  }

  template <typename Predicate>
  bool any(Predicate predicate) const {
    return std::ranges::any_of(nodes_,
                               [&](const auto& entry) { return std::invoke(predicate, entry.second); });
  }

  /// The ready nodes that would form an attempt now, by node rank. May be too few.
  std::vector<const NodeRecord*> choose(const Rules& rules) const;

  /// "2 of 4 nodes have joined (gpu-01, gpu-02); missing node ranks 2-3".
  std::string join_status(const Rules& rules) const;

 private:
  std::map<NodeId, NodeRecord> nodes_;
  std::unordered_map<int, NodeId> by_wanted_rank_;
  size_t joined_ = 0;
};

/// Holds something against a node, which may make it suspect.
void add_strike(JobState& job, NodeRecord& node, Strike::Kind kind, double seconds);
/// Gives a node that has just joined its own strikes, and the recent ones of launchers that its host has
/// lost. Launchers that run side by side on a host do not answer for each other.
void inherit_strikes(JobState& job, NodeRecord& node, const Roster& roster, double seconds);

}  // namespace dtrain::rendezvous
