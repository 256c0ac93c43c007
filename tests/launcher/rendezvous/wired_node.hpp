#pragma once

#include <set>
#include <vector>

#include "dtrain/common/overloaded.hpp"
#include "workers.hpp"

namespace dtrain::rendezvous {

/// The real Node, wired straight to a coordinator, with workers that start and stop at once. What it says
/// piles up in `said`.
class WiredNode {
 public:
  explicit WiredNode(const Join& join)
      : node(out_, {.join = join, .checks_health = true, .evidence = [this](bool) { return workers.seen; }}),
        said{join} {
    node.set_lease(kNever);
    node.set_connected(true);
  }

  void hear(Down message) {
    node.receive(std::move(message));
    settle();
  }

  /// Call after changing `workers`.
  void report() {
    node.on_workers(workers.status());
    settle();
  }

  void settle() {
    for (node.advance(); !out_.actions.empty(); node.advance()) {
      for (Action& action : std::exchange(out_.actions, {})) perform(std::get<NodeAction>(action));
    }
    std::ranges::move(node.take_messages(), std::back_inserter(said));
  }

 private:
  void perform(NodeAction& action) {
    const auto end = [this] {
      workers.end();
      node.on_workers(workers.status());
    };
    std::visit(Overloaded{
                   [&](StartWorkers& order) { workers = FakeWorkers(std::move(order.start)); },
                   [&](StopWorkers&) { slow_to_stop ? workers.signal() : end(); },
                   [&](KillWorkers&) { end(); },
                   [&](SampleWorkers& order) { node.on_sampled(order.survey.id); },
                   [&](CheckHealth&) { node.on_health(unhealthy); },
                   [&](OpenPort&) { node.pass_on(PortOpen{node.id()}); },
                   [&](TestLinks& order) {
                     LinksTested result;
                     for (const std::string& peer : order.addresses) {
                       result.reached.push_back(!unreachable.contains(peer));
                     }
                     node.pass_on(result);
                   },
                   [](auto&) {},
               },
               action);
  }

  Outbox out_;

 public:
  Node node;
  FakeWorkers workers;
  std::vector<Up> said;
  std::string unhealthy;
  bool slow_to_stop = false;
  std::set<NodeId> unreachable;
};

}  // namespace dtrain::rendezvous
