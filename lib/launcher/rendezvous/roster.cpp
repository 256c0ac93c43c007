#include "dtrain/launcher/rendezvous/roster.hpp"

#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>

#include <fmt/ranges.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/report/diagnosis/wording.hpp"

namespace dtrain::rendezvous {
namespace {

/// A launcher answers for those before it on its host for this long.
constexpr double kStrikeSeconds = 3600;
constexpr size_t kMostStrikes = 64;

/// With the node rank, since several launchers may share a host.
std::string host_key(const Join& join) {
  return fmt::format("{} {}", join.host, join.node_rank.value_or(-1));
}

/// One fault of each kind is allowed, so that a node which was killed may also sit out a partition.
std::string suspicion_of(const JobState& job, const NodeRecord& node) {
  const auto count = [&](Strike::Kind kind) {
    return std::ranges::count_if(
        job.strikes, [&](const Strike& strike) { return strike.node == node.id() && strike.kind == kind; });
  };
  if (count(Strike::Kind::kBrokenLinks) > 0) return "it cannot reach the other nodes";
  if (count(Strike::Kind::kHardware) > 0) return "it had a hardware fault";
  const auto failures = count(Strike::Kind::kFailure);
  const auto silences = count(Strike::Kind::kSilence);
  return std::max(failures, silences) < 2 ? "" : fmt::format("it caused {} failures", failures + silences);
}

std::string nodes_flag(const Rules& rules) {
  return rules.min_nodes == rules.max_nodes ? std::to_string(rules.max_nodes)
                                            : fmt::format("{}:{}", rules.min_nodes, rules.max_nodes);
}

/// Puts each node that asked for a rank as near to it as the others allow. The rest keep their order.
std::vector<const NodeRecord*> arrange(std::vector<const NodeRecord*> nodes) {
  const auto asked = [](const NodeRecord* node) { return node->join.node_rank.has_value(); };
  const auto others = std::ranges::stable_partition(nodes, asked).begin();
  std::ranges::sort(nodes.begin(), others, {}, [](const NodeRecord* node) { return *node->join.node_rank; });

  std::vector<const NodeRecord*> order;
  auto next_asked = nodes.begin();
  auto next_other = others;
  while (order.size() < nodes.size()) {
    const bool due =
        next_asked != others && std::cmp_less_equal(*(*next_asked)->join.node_rank, order.size());
    order.push_back(due || next_other == nodes.end() ? *next_asked++ : *next_other++);
  }
  return order;
}

}  // namespace

std::string Roster::objection(const Rules& rules, const Join& join) const {
  const Rules& theirs = join.rules;
  if (theirs.min_nodes < 1 || theirs.min_nodes > theirs.max_nodes || theirs.max_nodes > kMaxNodes ||
      join.workers < 1 || join.workers > kMaxWorkersPerNode || size() >= 2 * kMaxNodes) {
    return fmt::format("a job has 1 to {} nodes of 1 to {} workers", kMaxNodes, kMaxWorkersPerNode);
  }
  if (theirs.job_id != rules.job_id) {
    return fmt::format("it runs another job, not '{}'. Use that job's --rdzv-id, or another port.",
                       theirs.job_id);
  }
  if (theirs.min_nodes != rules.min_nodes || theirs.max_nodes != rules.max_nodes) {
    return fmt::format(
        "the job has --nnodes {}, but this node was given --nnodes {}. Give all nodes the same.",
        nodes_flag(rules), nodes_flag(theirs));
  }
  if (theirs.fixed_ranks != rules.fixed_ranks) {
    return "the job and this node differ in --rdzv-backend. Give all nodes the same.";
  }
  if (rules.fixed_ranks && (join.node_rank.value_or(-1) < 0 || *join.node_rank >= rules.max_nodes)) {
    return fmt::format("--node-rank must be from 0 to {}", rules.max_nodes - 1);
  }
  if (const NodeRecord* rival = rival_of(join); rival != nullptr && rival->reachable() && !rival->dismissal) {
    return fmt::format(
        "duplicate node rank: {} has already joined with --node-rank {}. Give each node its own.",
        rival->join.host, *join.node_rank);
  }
  return {};
}

const NodeRecord* Roster::rival_of(const Join& join) const {
  const auto found = join.node_rank ? by_wanted_rank_.find(*join.node_rank) : by_wanted_rank_.end();
  return found == by_wanted_rank_.end() ? nullptr : &nodes_.at(found->second);
}

NodeRecord& Roster::add(Join join) {
  const NodeId id = join.node;
  if (join.node_rank) by_wanted_rank_[*join.node_rank] = id;
  return nodes_[id] = {.join = std::move(join), .seniority = joined_++};
}

void Roster::remove(const NodeId& id) {
  const NodeRecord& node = nodes_.at(id);
  if (rival_of(node.join) == &node) by_wanted_rank_.erase(*node.join.node_rank);
  nodes_.erase(nodes_.find(id));
}

NodeRecord* Roster::find(const NodeId& id) {
  const auto found = nodes_.find(id);
  return found == nodes_.end() ? nullptr : &found->second;
}

std::vector<NodeId> Roster::ids() const { return nodes_ | std::views::keys | std::ranges::to<std::vector>(); }

std::vector<const NodeRecord*> Roster::choose(const Rules& rules) const {
  std::vector<const NodeRecord*> chosen;
  for (const auto& [id, node] : nodes_) {
    if (node.ready() && node.usable()) chosen.push_back(&node);
  }
  const auto standing = [](const NodeRecord* node) {
    return std::pair(node->last_rank.value_or(std::numeric_limits<int>::max()), node->seniority);
  };
  std::ranges::sort(chosen, {},
                    [&](const NodeRecord* node) { return std::pair(node->suspect(), standing(node)); });
  const size_t trusted = std::ranges::count(chosen, false, &NodeRecord::suspect);
  chosen.resize(std::min(chosen.size(), std::clamp<size_t>(trusted, rules.min_nodes, rules.max_nodes)));
  std::ranges::sort(chosen, {}, standing);
  return arrange(std::move(chosen));
}

std::string Roster::join_status(const Rules& rules) const {
  constexpr size_t kMostNames = 8;
  std::vector<std::string> names;
  std::vector<bool> present(rules.fixed_ranks ? rules.max_nodes : 0);
  for (const auto& [id, node] : nodes_) {
    if (!node.usable()) continue;
    names.push_back(node.join.host);
    if (rules.fixed_ranks) present.at(*node.join.node_rank) = true;
  }
  const int joined = static_cast<int>(names.size());
  std::ranges::sort(names);
  std::string text =
      fmt::format("{} of {} nodes joined ({})", joined, nodes_flag(rules), some_of(names, kMostNames));

  std::vector<int> missing;
  for (size_t rank = 0; rank < present.size(); ++rank) {
    if (!present[rank]) missing.push_back(static_cast<int>(rank));
  }
  if (!missing.empty()) return fmt::format("{}; missing node {}", text, report::name_ranks(missing));
  return joined < rules.min_nodes ? fmt::format("{}; {} missing", text, rules.min_nodes - joined) : text;
}

void add_strike(JobState& job, NodeRecord& node, Strike::Kind kind, double seconds) {
  job.strikes.push_back({kind, host_key(node.join), node.id(), seconds});
  if (job.strikes.size() > kMostStrikes) job.strikes.erase(job.strikes.begin());
  node.suspicion = suspicion_of(job, node);
}

void inherit_strikes(JobState& job, NodeRecord& node, const Roster& roster, double seconds) {
  // A launcher that brings the launch along ran beside the others, which may just not have joined again yet.
  const bool is_new = node.join.job.launch != job.launch;
  for (Strike& strike : job.strikes) {
    if (is_new && strike.host == host_key(node.join) && !roster.contains(strike.node) &&
        seconds - strike.seconds < kStrikeSeconds) {
      strike.node = node.id();
    }
  }
  node.suspicion = suspicion_of(job, node);
}

}  // namespace dtrain::rendezvous
