#include "dtrain/launcher/rendezvous/roster.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include <fmt/ranges.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/report/text.hpp"

namespace dtrain::rendezvous {
namespace {

std::string nodes_flag(const Rules& rules) {
  return rules.min_nodes == rules.max_nodes ? std::to_string(rules.max_nodes)
                                            : fmt::format("{}:{}", rules.min_nodes, rules.max_nodes);
}

/// Puts each node that asked for a rank as near to it as the others allow. The rest keep their order.
std::vector<const Node*> arrange(std::vector<const Node*> nodes) {
  const auto asked = [](const Node* node) { return node->join.node_rank.has_value(); };
  const auto others = std::ranges::stable_partition(nodes, asked).begin();
  std::ranges::sort(nodes.begin(), others, {}, [](const Node* node) { return *node->join.node_rank; });

  std::vector<const Node*> order;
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
  if (const Node* rival = rival_of(join); rival != nullptr && rival->reachable() && !rival->leave) {
    return fmt::format(
        "duplicate node rank: {} has already joined with --node-rank {}. Give each node its own.",
        rival->join.host, *join.node_rank);
  }
  return {};
}

const Node* Roster::rival_of(const Join& join) const {
  const auto found = join.node_rank ? by_wanted_rank_.find(*join.node_rank) : by_wanted_rank_.end();
  return found == by_wanted_rank_.end() ? nullptr : &nodes_.at(found->second);
}

Node& Roster::add(Join join) {
  const NodeId id = join.node;
  if (join.node_rank) by_wanted_rank_[*join.node_rank] = id;
  return nodes_[id] = {.join = std::move(join), .seniority = joined_++};
}

void Roster::remove(const NodeId& id) {
  const Node& node = nodes_.at(id);
  if (rival_of(node.join) == &node) by_wanted_rank_.erase(*node.join.node_rank);
  nodes_.erase(nodes_.find(id));
}

Node* Roster::find(const NodeId& id) {
  const auto found = nodes_.find(id);
  return found == nodes_.end() ? nullptr : &found->second;
}

std::vector<NodeId> Roster::ids() const {
  std::vector<NodeId> ids;
  ids.reserve(nodes_.size());
  for (const auto& [id, node] : nodes_) ids.push_back(id);
  return ids;
}

std::vector<const Node*> Roster::choose(const Rules& rules) const {
  std::vector<const Node*> chosen;
  for (const auto& [id, node] : nodes_) {
    if (node.ready && node.usable()) chosen.push_back(&node);
  }
  const auto standing = [](const Node* node) {
    return std::pair(node->last_rank.value_or(std::numeric_limits<int>::max()), node->seniority);
  };
  std::ranges::sort(chosen, {}, [&](const Node* node) { return std::pair(node->suspect(), standing(node)); });
  const size_t trusted = std::ranges::count(chosen, false, &Node::suspect);
  chosen.resize(std::min(chosen.size(), std::clamp<size_t>(trusted, rules.min_nodes, rules.max_nodes)));
  std::ranges::sort(chosen, {}, standing);
  return arrange(std::move(chosen));
}

std::string Roster::attendance(const Rules& rules) const {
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

}  // namespace dtrain::rendezvous
