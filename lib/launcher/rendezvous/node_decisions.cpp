// What a node orders its workers to do, and what it concludes when it has no coordinator to ask.

#include <fmt/format.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/rendezvous/node.hpp"

namespace dtrain::rendezvous {
namespace {

using Level = Say::Level;
using report::Outcome;

/// How long a coordinator that is out of touch has to come back and see to a failure or a signal.
constexpr double kPatienceSeconds = 2;
/// Beyond the shutdown timeout, how long a leaving node waits for the coordinator to conclude the attempt.
constexpr double kFarewellSeconds = 15;
/// After a second signal. Other nodes' workers may take their whole timeout, and the user has had enough.
constexpr double kLastWaitSeconds = 1;
/// A leaving node whose coordinator has just gone may be its successor, and the others then need it.
constexpr double kSuccessionSeconds = 0.25;

}  // namespace

void Node::advance() {
  if (phase_ != Phase::kTakingPart) return;
  if (!verdict_) decide_alone();
  if (attempt_) {
    give(order_due());
    if (!leave_ && !attempt_->loss && out_.reached(attempt_->announce_stop_at)) {
      attempt_->announce_stop_at = kNever;
      out_.say(Level::kJobNews, fmt::format("{}; stopping the workers", trim(attempt_->stop->reason)));
    }
  }
  if (verdict_) {
    phase_ = Phase::kDismissing;
    return out_.add(DismissWorkers{verdict_->outcome == Outcome::kSucceeded});
  }
  if (has_workers()) return;
  if (attempt_ && attempt_->loss && !attempt_->concluded) {
    conclude_alone();
    if (connected_ && readiness_ == Readiness::kNotAsked) observe();  // It is a member after all.
  }
  if (connected_ && readiness_ == Readiness::kAsked) say_ready();
}

/// Whatever the coordinator does or fails to do, a signal ends the node within a bounded time.
void Node::decide_alone() {
  if (leave_) {
    const bool alone = !connected_ && !has_workers() && out_.reached(cut_off_at_ + kSuccessionSeconds);
    const bool overdue = out_.reached(left_at_ + setup_.shutdown_timeout + kFarewellSeconds) ||
                         (rules_.max_nodes > 1 && out_.reached(killed_at_ + kLastWaitSeconds));
    if (!alone && !overdue) return;
    const bool unheard =
        leave_->whole_job && !connected_ && job().attempts > 0 && job().sequel != Sequel::kEnd;
    verdict_ = {Outcome::kStopped, 128 + leave_->signal, unheard ? kOthersNotTold : ""};
    return;
  }
  if (connected_ || !attempt_ || attempt_->loss || job().can_go_on(rules_)) return;
  // The attempt is lost and no other can follow, so there is nothing to wait for.
  const double troubled = attempt_->stop ? cut_off_at_ : std::max(attempt_->failed_at, cut_off_at_);
  if (!out_.reached(troubled + kPatienceSeconds)) return;
  abandon(Loss::kCoordinatorSilent);
  end_job_alone(/*in_doubt=*/true);
}

/// Whether a later attempt may be running, or may have run, for all that this node can tell.
bool Node::may_be_superseded() {
  if (attempt_->vouched_for || !out_.reached(lease_until_)) return false;
  // Without fixed ranks, another node's leaving can also start an attempt, and costs no restart.
  return job().restarts_left(rules_) || !rules_.fixed_ranks;
}

Node::Order Node::order_due() {
  Attempt& attempt = *attempt_;
  if (attempt.superseded || killed_at_ != kNever) return Order::kKill;
  if (attempt.order >= Order::kStop) return attempt.order;
  const bool finished_well = attempt.workers.phase == WorkerPhase::kSucceeded && attempt.concluded;
  if (finished_well && !attempt.loss) return attempt.order;

  const bool must_stop =
      attempt.stop || attempt.loss || leave_ || verdict_ ||
      (!connected_ && out_.reached(std::max(attempt.failed_at, cut_off_at_) + kPatienceSeconds));
  if (!may_be_superseded()) return must_stop ? Order::kStop : Order::kRun;
  // A lease also lapses when a whole job is suspended, and is back at the next heartbeat.
  if (verdict_ || (leave_ && out_.reached(left_at_ + kPatienceSeconds))) return Order::kKill;
  if (attempt.order == Order::kNone) return Order::kNone;
  // A job that cannot do without this node waits for it, so its workers may as well go on training.
  return must_stop || update_.can_shrink ? Order::kSuspend : attempt.order;
}

void Node::give(Order order) {
  Attempt& attempt = *attempt_;
  const Order before = std::exchange(attempt.order, order);
  if (order == before) return;
  if (before == Order::kNone) {
    // An order to stop that follows at once keeps the workers from ever being spawned.
    if (order == Order::kRun) announce_start();
    out_.add(StartWorkers{attempt.start});
  }
  if (order == Order::kKill) {
    if (attempt.workers.phase == WorkerPhase::kRunning && killed_at_ == kNever) {
      out_.say(Level::kWarning, fmt::format("the job {} gone on without this node; killing its workers",
                                            attempt.superseded ? "has" : "may have"));
    }
    return out_.add(KillWorkers{});
  }
  if (order != Order::kStop) {
    if (order == Order::kSuspend || before == Order::kSuspend) {
      out_.add(SuspendWorkers{order == Order::kSuspend});
    }
    return;
  }
  StopWorkers stop{.signal = leave_ ? leave_->signal : SIGTERM};
  stop.halt = !leave_ && !verdict_ && (attempt.stop ? attempt.stop->may_go_on : job().can_go_on(rules_));
  if (attempt.stop && !leave_) stop.culprits = {attempt.stop->culprits.begin(), attempt.stop->culprits.end()};
  const auto& cause = attempt.stop ? attempt.stop->cause : std::nullopt;
  stop.rank_failed = (cause && cause->kind != report::Kind::kPreempted) ||
                     (attempt.loss && attempt.start.coordinator_assignment.workers > 0);
  stop.stuck =
      cause && (cause->kind == report::Kind::kHang || cause->kind == report::Kind::kCollectiveMismatch);
  // A halt runs no handler, and keeps what the engine holds in memory.
  if (attempt.uncertain) stop = {.signal = SIGKILL, .halt = stop.halt};
  out_.add(std::move(stop));
}

void Node::announce_start() {
  const Start& start = attempt_->start;
  if (start.attempt == 0 && rules_.max_nodes == 1) return;
  const std::string budget =
      start.restarts > 0 ? fmt::format(" (restart {} of {})", start.restarts, rules_.max_restarts) : "";
  const std::string nodes = rules_.max_nodes > 1 ? " on " + counted(start.nodes, "node") : "";
  out_.say(Level::kJobNews, fmt::format("starting attempt {}{} with {}{}", start.attempt + 1, budget,
                                        counted(start.world_size, "worker"), nodes));
}

void Node::abandon(Loss loss) {
  if (!attempt_->loss) attempt_->loss = loss;
}

void Node::end_job_alone(bool in_doubt) {
  if (verdict_) return;
  exit_code_from_cause_ = job().sequel != Sequel::kEnd;
  verdict_ = exit_code_from_cause_ ? Verdict{Outcome::kFailed, kNodeLostExitCode} : job().verdict;
  if (!in_doubt) unrecorded_ = {job().launch, rules_.job_id, job().term, job().attempts, *verdict_};
}

void Node::on_dismissed() {
  if (attempt_ && !attempt_->concluded) conclude_alone();
  phase_ = Phase::kDone;
}

/// Diagnoses the attempt from what this node has seen, and from what the coordinator said before it was lost.
void Node::conclude_alone() {
  Attempt& attempt = *attempt_;
  const Start& start = attempt.start;
  report::Evidence seen{.nodes = {evidence(/*in_full=*/true)}};
  const bool was_host = start.coordinator_assignment.workers > 0 &&
                        start.coordinator_assignment.node_rank == start.assignment.node_rank;
  const bool resized = attempt.stop && !attempt.stop->note.empty();
  const bool cut_off = attempt.loss == Loss::kEvicted || was_host;
  if (attempt.loss && !resized) {
    if (!cut_off) seen.nodes.push_back(start.coordinator_assignment.blank_evidence());
    report::NodeEvidence& lost = seen.nodes.back();
    if (lost.host.empty()) {
      lost.host = attempt.coordinator.empty() ? "the coordinator's host" : attempt.coordinator;
    }
    const char* end = attempt.loss == Loss::kCoordinatorGone ? "died" : "stopped answering";
    lost.lost =
        cut_off ? "it was cut off from the job" : fmt::format("its launcher, the coordinator, {}", end);
    lost.after_failure = attempt.cause || attempt.failed_at + kSameMomentSeconds < cut_off_at_;
    std::ranges::stable_sort(seen.nodes, {}, &report::NodeEvidence::node_rank);
  }
  report::Attempt record{.attempt = start.attempt,
                         .world_size = start.world_size,
                         .start_seconds = start.seconds,
                         .end_seconds = std::max(out_.now - job_started_, start.seconds),
                         .note = resized ? attempt.stop->note : ""};
  report::conclude(record, std::move(seen));

  auto& cause = record.diagnosis.root_cause;
  const bool explained = attempt.cause && attempt.cause->kind != report::Kind::kUnknown;
  if (explained || resized) {  // The first cause stands.
    if (cause && cause->kind == report::Kind::kNodeLost) record.diagnosis.other_causes.push_back(*cause);
    cause = attempt.cause;
  }
  if (exit_code_from_cause_ && cause) verdict_->exit_code = cause->exit_code;
  attempt.concluded = true;
  last_report_ = record;
  out_.add(RecordAttempt{std::move(record)});
}

}  // namespace dtrain::rendezvous
