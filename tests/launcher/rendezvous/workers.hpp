#pragma once

#include <csignal>
#include <string>

#include "dtrain/launcher/rendezvous/node.hpp"

namespace dtrain::rendezvous {

/// Stands in for one node's worker processes in one attempt.
struct FakeWorkers {
  Start start;
  report::NodeEvidence seen;
  WorkerPhase phase = WorkerPhase::kStopped;
  bool stopping = false;
  bool suspended = false;

  FakeWorkers() = default;
  explicit FakeWorkers(Start order)
      : start(std::move(order)), seen(start.assignment.blank_evidence()), phase(WorkerPhase::kRunning) {}

  bool alive() const { return phase == WorkerPhase::kRunning; }
  bool failed() const { return std::ranges::any_of(seen.ranks, &report::RankEvidence::failed); }
  bool training() const { return alive() && !stopping && !suspended && !failed(); }
  Node::WorkerStatus status() const { return {phase, /*all_started=*/true, failed()}; }

  /// The first of them ends like this.
  void fail(report::Exit exit, const std::string& last_words = "") {
    seen.ranks[0].exit = exit;
    seen.ranks[0].stderr_tail = last_words;
  }

  void succeed() {
    for (auto& rank : seen.ranks) rank.exit.emplace();
    phase = WorkerPhase::kSucceeded;
  }

  void signal() {
    stopping = true;
    if (phase == WorkerPhase::kSucceeded) phase = WorkerPhase::kRunning;
    for (auto& rank : seen.ranks) {
      if (!rank.exit) rank.stop_time = 1;
    }
  }

  void end() {
    signal();
    for (auto& rank : seen.ranks) {
      if (!rank.exit) rank.exit = {.signal = SIGTERM, .time = 2};
    }
    phase = WorkerPhase::kStopped;
  }
};

}  // namespace dtrain::rendezvous
