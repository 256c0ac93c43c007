#pragma once

#include "dtrain/launcher/rendezvous/coordinator_link.hpp"

namespace dtrain::rendezvous {

/// All of one launcher's decisions: its node, its link, and the coordinator if it hosts one. The launcher and
/// the simulation drive it alike: they report events through node() and link(), call advance(), and do what
/// that returns.
class Participant {
 public:
  Participant(Node::Setup node, CoordinatorLink::Setup link, double now)
      : out_{{.now = now}}, node_(out_, std::move(node)), link_(out_, node_, std::move(link)) {}

  Node& node(double now) { return out_.now = now, node_; }
  CoordinatorLink& link(double now) { return out_.now = now, link_; }
  const Node& node() const { return node_; }
  const CoordinatorLink& link() const { return link_; }

  std::vector<Action> advance(double now) {
    out_.now = now;
    do {
      out_.wake = kNever;
      node_.advance();
    } while (link_.advance());
    if (link_.closed() && !std::exchange(exited_, true)) out_.add(ExitLauncher{*node_.verdict()});
    return std::exchange(out_.actions, {});
  }
  /// When to call advance() if no event comes first.
  double deadline() const { return out_.wake; }

 private:
  Outbox out_;
  Node node_;
  CoordinatorLink link_;
  bool exited_ = false;
};

}  // namespace dtrain::rendezvous
