// What a node does when it has no coordinator to ask.

#include <csignal>

#include "dtrain/common/clock.hpp"
#include "dtrain/launcher/agent/agent.hpp"
#include "dtrain/launcher/os/log.hpp"

namespace dtrain::agent {
namespace {

using rendezvous::Stage;
using report::Outcome;

/// After a worker has failed, how long the coordinator has to come back and see to it.
constexpr double kPatienceSeconds = 2;
constexpr int kNodeLostExitCode = 128 + SIGKILL;

}  // namespace

void Agent::on_coordinator_lost() {
  if (finishing_) return;
  log::warning("lost the coordinator at {}", link_.where());
  if (current_) abandon(Loss::kCoordinatorDied);
}

void Agent::on_link_failure(const std::string& reason, bool refused) {
  const int exit_code = refused ? 2 : 1;
  due_verdict_ = {Outcome::kFailed, past_.attempts > 0 ? kNodeLostExitCode : exit_code, reason};
  if (current_) {
    abandon(refused ? Loss::kEvicted : Loss::kCoordinatorSilent);
  } else {
    finish(*due_verdict_);
  }
}

void Agent::act_alone() {
  if (link_.up()) return;
  for (const auto& [id, answer] : std::exchange(queries_, {})) {
    answer(current_ ? std::vector{evidence(/*in_full=*/false)} : std::vector<report::NodeEvidence>());
  }
  if (finishing_ || (current_ && current_->abandoned)) return;
  if (leave_) {
    // The coordinator's connection may merely be re-forming, so it gets as long as the workers take.
    const rendezvous::Verdict stopped{Outcome::kStopped, 128 + leave_->signal};
    if (!current_ || crew_.stage() == Stage::kStopped) {
      alone_timer_.set(0, [this, stopped] { finish(stopped); });
    }
  } else if (current_ && (crew_.any_failed() || crew_.stopping()) && !alone_timer_.pending()) {
    alone_timer_.set(kPatienceSeconds, [this] {
      if (link_.up() || !current_) return;
      if (!restarts_left()) return abandon(Loss::kCoordinatorSilent);
      if (!crew_.stopping()) crew_.stop({.signal = SIGTERM, .halt = true});
    });
  }
}

void Agent::abandon(Loss loss) {
  if (!current_->abandoned) current_->abandoned = loss;
  if (!troubled_since_) troubled_since_ = monotonic_seconds();
  if (!crew_.stopping()) crew_.stop({.signal = SIGTERM, .halt = restarts_left() && !due_verdict_});
  if (crew_.stage() == Stage::kStopped) os::post(io_, [this] { on_crew_change(); });
}

void Agent::conclude_alone() {
  if (recorder_.concluded(current_->start.attempt()) == nullptr) {
    report::Attempt attempt = own_account();
    const auto& cause = attempt.diagnosis.root_cause;
    if (!restarts_left() && !due_verdict_ && current_->abandoned != Loss::kEvicted) {
      due_verdict_ = {Outcome::kFailed, cause ? cause->exit_code : kNodeLostExitCode};
    }
    past_.restarts = std::min(past_.restarts + 1, rules_.max_restarts);
    record(std::move(attempt));
  }
  current_.reset();
  if (leave_) due_verdict_ = {Outcome::kStopped, 128 + leave_->signal};
  if (due_verdict_) return finish(*due_verdict_);
  if (link_.up()) say_ready();
}

report::Attempt Agent::own_account() {
  const rendezvous::Start& start = current_->start;
  report::Evidence seen{.nodes = {evidence(/*in_full=*/true)}};
  if (current_->abandoned == Loss::kEvicted ||
      (current_->abandoned && start.coordinator_seat.node_rank == start.seat.node_rank &&
       start.coordinator_seat.workers > 0)) {
    seen.nodes.front().lost = "it was cut off from the job";
  } else if (current_->abandoned) {
    report::NodeEvidence coordinator = start.coordinator_seat.blank_evidence();
    if (coordinator.host.empty()) coordinator.host = link_.where();
    coordinator.lost = current_->abandoned == Loss::kCoordinatorDied
                           ? "its launcher, the coordinator, died"
                           : "its launcher, the coordinator, stopped answering";
    seen.nodes.insert(coordinator.node_rank <= start.seat.node_rank ? seen.nodes.begin() : seen.nodes.end(),
                      std::move(coordinator));
  }
  report::Attempt attempt{.attempt = start.attempt(),
                          .world_size = start.world_size,
                          .start_seconds = start.job.seconds,
                          .end_seconds = monotonic_seconds() - job_started_};
  report::conclude(attempt, std::move(seen));
  return attempt;
}

}  // namespace dtrain::agent
