#include "link_test.hpp"

#include <set>

#include <fmt/format.h>

#include "dtrain/common/phrases.hpp"

namespace dtrain::rendezvous {
namespace {

constexpr size_t kMostTargets = 4;
constexpr double kAnswerSeconds = 1.5;
constexpr size_t kHostsShown = 4;

}  // namespace

LinkTest::LinkTest(CoordinatorOutbox& out, const std::vector<Subject>& subjects)
    : out_(out), deadline_(out.now + kAnswerSeconds) {
  std::vector<NodeId> nodes;
  for (const Subject& subject : subjects) {
    index_[subject.node] = entries_.size();
    entries_.push_back({subject});
    nodes.push_back(subject.node);
  }
  out_.send(std::move(nodes), OpenPort{});
}

LinkTest::Entry* LinkTest::awaited(const NodeId& node) {
  const auto found = index_.find(node);
  if (found == index_.end() || std::exchange(entries_[found->second].answered, true)) return nullptr;
  ++answers_;
  return &entries_[found->second];
}

void LinkTest::receive(const NodeId& from, const PortOpen& port) {
  if (Entry* entry = testing_ ? nullptr : awaited(from)) entry->address = port.address;
}

void LinkTest::receive(const NodeId& from, const LinksTested& result) {
  Entry* entry = testing_ ? awaited(from) : nullptr;
  if (entry != nullptr && result.reached.size() == entry->targets.size()) entry->reached = result.reached;
}

bool LinkTest::advance() {
  if (answers_ < entries_.size() && !out_.reached(deadline_)) return false;
  if (std::exchange(testing_, true)) return true;
  answers_ = 0;
  deadline_ = out_.now + kLinkSeconds + kAnswerSeconds;
  send_targets();
  return out_.reached(deadline_);
}

void LinkTest::send_targets() {
  const size_t count = entries_.size();
  const size_t targets = std::min(count - 1, kMostTargets);
  for (size_t from = 0; from < count; ++from) {
    TestLinks order;
    // Evenly spread, so that most links of a rack that is cut off lead out of it.
    for (size_t step = 1; step <= targets; ++step) {
      const size_t to = (from + step * count / (targets + 1)) % count;
      if (entries_[to].address.empty()) continue;
      entries_[from].targets.push_back(to);
      order.addresses.push_back(entries_[to].address);
    }
    entries_[from].answered = false;
    out_.send({entries_[from].subject.node}, std::move(order));
  }
}

LinkTest::Findings LinkTest::findings() const {
  std::vector<std::set<size_t>> broken(entries_.size());
  std::set<std::pair<size_t, size_t>> tested;
  for (size_t from = 0; from < entries_.size(); ++from) {
    for (size_t at = 0; at < entries_[from].reached.size(); ++at) {
      const size_t to = entries_[from].targets[at];
      tested.insert(std::minmax(from, to));
      if (entries_[from].reached[at]) continue;
      broken[from].insert(to);
      broken[to].insert(from);
    }
  }
  const size_t failed =
      std::ranges::count_if(tested, [&](auto link) { return broken[link.first].contains(link.second); });
  if (tested.empty()) return {};
  if (failed == 0) return {.remark = "the nodes reach each other over TCP"};
  if (failed == tested.size() && failed > 1) {
    return {.remark =
                "no node reaches another over TCP, except on the coordinator's port: suspect a firewall"};
  }

  // Takes out the node with the most broken links, until none is left.
  std::set<std::pair<size_t, size_t>> worst;
  for (size_t node = 0; node < broken.size(); ++node) worst.emplace(broken[node].size(), node);
  Findings findings;
  while (worst.rbegin()->first > 0) {
    const size_t node = worst.extract(std::prev(worst.end())).value().second;
    std::vector<std::string> hosts;
    for (const size_t peer : broken[node]) {
      hosts.push_back(entries_[peer].subject.host);
      worst.erase({broken[peer].size(), peer});
      broken[peer].erase(node);
      worst.emplace(broken[peer].size(), peer);
    }
    findings.cut_off[entries_[node].subject.node] = "it is cut off from " + some_of(hosts, kHostsShown);
  }
  return findings;
}

}  // namespace dtrain::rendezvous
