#include "wait_graph.hpp"

#include <algorithm>
#include <cctype>
#include <map>
#include <numeric>
#include <ranges>
#include <unordered_map>

#include <fmt/format.h>

namespace dtrain::report {
namespace {

using channel::Collective;

/// How many collectives a rank has entered along each dimension of the mesh.
using Counts = std::map<std::string, int64_t>;

/// Beyond this, the ranks are too far apart for their counts to single one out.
constexpr size_t kMostDistinctCounts = 1024;

/// On a GPU, a rank queues collectives behind the one that it is stuck in, and has not really entered them.
int64_t entered(const Finding& finding, const Collective& collective) {
  const bool queued = collective.pending && &collective != awaited_by(finding);
  return collective.sequence - (queued ? 1 : 0);
}

int64_t entered_in(const Finding& finding, std::string_view group) {
  const auto own = collectives_of(finding);
  const auto latest = std::ranges::find(own, group, &Collective::group);
  return latest == own.end() ? 0 : entered(finding, *latest);
}

/// Groups of one dimension have its name or, without one, the same size and stride.
std::string dimension_of(const Collective& collective) {
  const std::vector<int>& members = collective.members;
  if (!collective.label.empty() || members.size() < 2) return collective.label;
  return fmt::format("{} {}", members.size(), members[1] - members[0]);
}

Counts counts_of(const Finding& finding) {
  Counts counts;
  for (const Collective& collective : collectives_of(finding)) {
    counts[dimension_of(collective)] += entered(finding, collective);
  }
  return counts;
}

bool leads_somewhere(const Counts& leader, const Counts& rival) {
  return std::ranges::any_of(leader, [&](const auto& count) {
    const auto theirs = rival.find(count.first);
    return count.second > (theirs == rival.end() ? 0 : theirs->second);
  });
}

/// Of two ranks that make the same calls in the same order, one is at least as far in every dimension.
bool disagree(const Counts& one, const Counts& other) {
  return leads_somewhere(one, other) && leads_somewhere(other, one);
}

int64_t total_of(const Finding& finding) {
  return std::ranges::fold_left(counts_of(finding) | std::views::values, int64_t{0}, std::plus());
}

/// The ranks with the highest score, if that is above 0.
template <typename Score>
WaitGraph::Ranks highest(const WaitGraph::Ranks& ranks, Score score) {
  WaitGraph::Ranks best;
  int64_t most = 1;
  for (const Finding* rank : ranks) {
    const int64_t own = score(*rank);
    if (own > most) best.clear();
    if (own >= most) best.push_back(rank);
    most = std::max(most, own);
  }
  return best;
}

/// Visits what is `open` and can be reached from `start`, closes it, and appends it to `order` as it is left.
void search(const std::vector<std::vector<size_t>>& edges, size_t start, std::vector<bool>& open,
            std::vector<size_t>& order) {
  if (!open[start]) return;
  open[start] = false;
  for (std::vector<std::pair<size_t, size_t>> path{{start, 0}}; !path.empty();) {
    auto& [node, next] = path.back();
    if (next == edges[node].size()) {
      order.push_back(node);
      path.pop_back();
    } else if (const size_t target = edges[node][next++]; open[target]) {
      open[target] = false;
      path.emplace_back(target, 0);
    }
  }
}

}  // namespace

bool is_waiting(const Finding& finding) {
  if (finding.role != Role::kRunning) return finding.role == Role::kVictim;
  if (std::tolower(finding.rank->process_state) == 't') return false;
  const std::optional<channel::WorkerSample>& sample = finding.rank->sample;
  if (!sample) return finding.meaning >= Meaning::kTimedOut;
  return sample->waiting || std::ranges::any_of(sample->collectives, &Collective::pending) ||
         (finding.meaning >= Meaning::kTimedOut && !finding.failure) || finding.named_collective;
}

std::span<const Collective> collectives_of(const Finding& finding) {
  if (finding.rank->sample && !finding.rank->sample->collectives.empty()) {
    return finding.rank->sample->collectives;
  }
  if (finding.named_collective) return {&*finding.named_collective, 1};
  return {};
}

const Collective* awaited_by(const Finding& finding) {
  const Collective* oldest = nullptr;
  for (const Collective& collective : collectives_of(finding)) {
    if (collective.pending && (oldest == nullptr || collective.seconds > oldest->seconds)) {
      oldest = &collective;
    }
  }
  return oldest != nullptr && is_waiting(finding) ? oldest : nullptr;
}

std::optional<int> peer_of(const Finding& finding) {
  return finding.rank->sample && is_waiting(finding) ? finding.rank->sample->peer : std::nullopt;
}

std::string plain_name(const Collective& collective) {
  std::string name;
  for (const unsigned char c : collective.name) {
    if (std::isalpha(c)) name += static_cast<char>(std::tolower(c));
  }
  return name;
}

bool is_point_to_point(const Collective& collective) {
  const std::string name = plain_name(collective);
  return name.contains("send") || name.contains("recv") || name == "coalesced";
}

WaitGraph::WaitGraph(std::span<const Finding> findings) : findings_(findings) {
  std::unordered_map<int, size_t> index_of;
  for (const Finding& finding : findings) index_of[finding.number()] = add_node();

  struct Group {
    const std::vector<int>* members;
    std::map<int64_t, size_t> awaited;  ///< The node of each sequence number.
  };
  std::map<std::string_view, Group> groups;
  for (const auto& [index, finding] : std::views::enumerate(findings)) {
    if (const auto peer = peer_of(finding); peer && index_of.contains(*peer)) {
      add_edge(index, index_of[*peer]);
    }
    const Collective* awaited = awaited_by(finding);
    if (awaited == nullptr || is_point_to_point(*awaited)) continue;
    Group& group = groups.try_emplace(awaited->group, &awaited->members).first->second;
    if (!group.awaited.contains(awaited->sequence)) group.awaited[awaited->sequence] = add_node();
    add_edge(index, group.awaited[awaited->sequence]);
  }

  for (const auto& [name, group] : groups) {
    // A collective needs the one before it, so a member is linked only to the first that it has not entered.
    for (auto later = std::next(group.awaited.begin()); later != group.awaited.end(); ++later) {
      add_edge(later->second, std::prev(later)->second);
    }
    const auto link = [&](size_t member) {
      // NOLINTNEXTLINE(modernize-type-traits): it is about a type in libstdc++'s declaration.
      const auto next = group.awaited.upper_bound(entered_in(findings[member], name));
      if (next != group.awaited.end()) add_edge(next->second, member);
    };
    for (size_t member = 0; group.members->empty() && member < findings.size(); ++member) link(member);
    for (const int member : *group.members) {
      if (index_of.contains(member)) link(index_of[member]);
    }
  }
}

size_t WaitGraph::add_node() {
  needs_.emplace_back();
  needed_by_.emplace_back();
  return needs_.size() - 1;
}

void WaitGraph::add_edge(size_t waiter, size_t needed) {
  needs_[waiter].push_back(needed);
  needed_by_[needed].push_back(waiter);
}

WaitGraph::Ranks WaitGraph::deadlock() const {
  // What is left once every chain that ends has been taken away leads to a cycle.
  std::vector<size_t> needs_left =
      needs_ | std::views::transform(std::ranges::size) | std::ranges::to<std::vector>();
  std::vector<size_t> ends;
  for (size_t node = 0; node < needs_.size(); ++node) {
    if (needs_left[node] == 0) ends.push_back(node);
  }
  std::vector<bool> left(needs_.size(), true);
  while (!ends.empty()) {
    const size_t end = ends.back();
    ends.pop_back();
    left[end] = false;
    for (const size_t waiter : needed_by_[end]) {
      if (--needs_left[waiter] == 0) ends.push_back(waiter);
    }
  }
  // The node that a search against the edges leaves last is in a cycle that leads to no other (Kosaraju).
  std::vector<size_t> order;
  std::vector<bool> open = left;
  for (size_t node = 0; node < needs_.size(); ++node) search(needed_by_, node, open, order);
  std::vector<size_t> cycle;
  if (!order.empty()) search(needs_, order.back(), left, cycle);
  std::ranges::sort(cycle);
  Ranks ranks;
  for (const size_t node : cycle) {
    if (node < findings_.size()) ranks.push_back(&findings_[node]);
  }
  return ranks;
}

WaitGraph::Ranks WaitGraph::origin_of(const Ranks& deadlock) const {
  std::map<Counts, int64_t> ranks_with;
  for (const Finding& finding : findings_) {
    if (finding.role != Role::kFinished) ++ranks_with[counts_of(finding)];
  }
  if (ranks_with.size() > kMostDistinctCounts) return {};
  std::map<Counts, int64_t> disagreements;
  for (const auto& [one, unused] : ranks_with) {
    for (const auto& [other, ranks] : ranks_with) disagreements[one] += disagree(one, other) ? ranks : 0;
  }
  Ranks origin = highest(deadlock, [&](const Finding& rank) { return disagreements[counts_of(rank)]; });
  if (!origin.empty()) return origin;

  // Messages are not counted. The one that is missing is waited for by a rank whose peer has gone on
  // furthest.
  const auto peer = [this](const Finding& rank) {
    return &findings_[needs_[&rank - findings_.data()].front()];
  };
  origin = highest(deadlock, [&](const Finding& rank) {
    const bool has_peer = peer_of(rank) && needs_[&rank - findings_.data()].front() < findings_.size();
    return has_peer ? 1 + total_of(*peer(rank)) - total_of(rank) : 0;
  });
  for (const Finding* waiter : Ranks(origin)) origin.push_back(peer(*waiter));
  std::ranges::sort(origin);
  origin.erase(std::ranges::unique(origin).begin(), origin.end());
  return origin;
}

}  // namespace dtrain::report
