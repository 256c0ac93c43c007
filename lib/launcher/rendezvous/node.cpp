// What a node learns and tells. What it decides is in node_decisions.cpp.

#include "dtrain/launcher/rendezvous/node.hpp"

#include <fmt/format.h>

#include "dtrain/common/overloaded.hpp"
#include "dtrain/common/text.hpp"

namespace dtrain::rendezvous {
namespace {

using Level = Say::Level;
using Standing = Welcome::Standing;

/// If the job ends with a stop, its summary says it all, unless stopping takes long enough to wonder.
constexpr double kQuietStopSeconds = 0.5;

}  // namespace

Node::Node(Outbox& out, Setup setup) : out_(out), setup_(std::move(setup)), rules_(setup_.join.rules) {}

Join Node::join() const {
  Join join = setup_.join;
  join.rules = rules_;
  join.job = job();
  join.job.seconds = out_.now - job_started_;
  join.last_attempt = last_attempt_;
  join.last_node_rank = last_node_rank_;
  join.busy = has_workers();
  join.done = !attempt_;
  return join;
}

void Node::leave(Leave leave) {
  if (leave_) {
    killed_at_ = std::min(killed_at_, out_.now);
    if (phase_ == Phase::kDismissing) out_.add(KillWorkers{});
    return;
  }
  leave_ = leave;
  left_at_ = out_.now;
  if (readiness_ == Readiness::kChecking) readiness_ = Readiness::kAsked;
  send(leave);
}

void Node::on_workers(WorkerStatus status) {
  if (!attempt_ || attempt_->order == Order::kNone) return;
  Attempt& attempt = *attempt_;
  attempt.workers = status;
  attempt.failed_at = status.any_failed ? std::min(attempt.failed_at, out_.now) : kNever;
  const bool stopping = attempt.order >= Order::kStop;
  // A node that was suspended may hear how the attempt ended before it sees its workers start.
  const bool announce = !attempt.announced && !attempt.concluded && status.all_started && !stopping;
  const bool failing = (status.any_failed || attempt.watched) && !stopping;
  if (!attempt.loss && (announce || failing || status.phase != attempt.reported)) observe();
  if (!announce) return;
  attempt.announced = true;
  out_.add(RecordAttempt{{.attempt = attempt.start.attempt,
                          .world_size = attempt.start.world_size,
                          .start_seconds = attempt.start.seconds,
                          .nodes = {evidence(/*in_full=*/false)}}});
}

void Node::on_health(std::string failure) {
  if (readiness_ != Readiness::kChecking) return;
  readiness_ = Readiness::kNotAsked;
  Ready ready{.unhealthy = std::move(failure)};
  if (last_report_ && last_report_->attempt >= coordinator_has_) ready.last_attempt = last_report_;
  send(std::move(ready));
}

void Node::say_ready() {
  attempt_.reset();
  readiness_ = Readiness::kChecking;
  if (setup_.checks_health && !leave_) {
    out_.add(CheckHealth{});
  } else {
    on_health("");
  }
}

void Node::receive(Down message) {
  if (verdict_) return;
  std::visit(Overloaded{
                 [&](Welcome& welcome) { on_welcome(std::move(welcome)); },
                 [&](Update& update) { on_update(std::move(update)); },
                 [&](Notice& notice) { out_.say(Level::kJobNews, std::string(trim(notice.text))); },
                 [&](LongWait& wait) { out_.add(std::move(wait)); },
                 [&](Stragglers& news) { out_.add(std::move(news)); },
                 [&](channel::ProfileRequest& request) { out_.add(request); },
                 [&](Start& start) { on_start(std::move(start)); },
                 [&](Survey& survey) { on_survey(survey); },
                 [&](Stop& stop) { on_stop(std::move(stop)); },
                 [&](OpenPort& order) { out_.add(order); },
                 [&](TestLinks& order) { out_.add(std::move(order)); },
                 [&](Ended& ended) { on_ended(std::move(ended)); },
                 [&](Verdict& verdict) { verdict_ = std::move(verdict); },
                 [&](Ending& ending) { on_ending(ending); },
                 [&](Answer& answer) { out_.add(std::move(answer)); },
                 [](Refused&) {},  // These two are the link's business.
                 [](Handover&) {},
             },
             message);
}

void Node::on_welcome(Welcome welcome) {
  if (welcome.rules.max_restarts != rules_.max_restarts) {
    out_.say(Level::kWarning, fmt::format("the job has --max-restarts {}, which overrides this node's {}",
                                          welcome.rules.max_restarts, rules_.max_restarts));
  }
  rules_ = std::move(welcome.rules);
  coordinator_has_ = welcome.concluded;
  on_update(std::move(welcome.update));
  if (leave_) send(*leave_);
  if (welcome.standing == Standing::kMember) return observe();
  readiness_ = Readiness::kAsked;
  if (!attempt_) return;
  attempt_->superseded = attempt_->superseded || welcome.standing == Standing::kSuperseded;
  attempt_->uncertain = welcome.standing == Standing::kUncertain && !attempt_->vouched_for;
  abandon(Loss::kEvicted);
}

void Node::on_update(Update update) {
  job_started_ = out_.now - update.job.seconds;
  update_ = std::move(update);
}

void Node::on_start(Start start) {
  if (attempt_) return;  // A reminder: a node forgets one attempt before it says Ready for another.
  readiness_ = Readiness::kNotAsked;
  last_attempt_ = start.attempt;
  last_node_rank_ = start.assignment.node_rank;
  attempt_ = {.start = std::move(start)};
}

void Node::on_survey(const Survey& survey) {
  if (!attempt_ || attempt_->order == Order::kNone) return;
  attempt_->watched = attempt_->watched || survey.keep;
  if (survey.sample) {
    out_.add(SampleWorkers{survey});
  } else {
    observe(survey.id);
  }
}

void Node::on_stop(Stop stop) {
  if (!attempt_ || attempt_->stop) return;
  attempt_->announce_stop_at = out_.now + (stop.may_go_on ? 0 : kQuietStopSeconds);
  attempt_->cause = stop.cause;
  attempt_->stop = std::move(stop);
}

void Node::on_ended(Ended ended) {
  coordinator_has_ = std::max(coordinator_has_, ended.attempt.attempt + 1);
  if (attempt_ && attempt_->start.attempt == ended.attempt.attempt) {
    attempt_->concluded = true;
    attempt_->announce_stop_at = kNever;
    // Otherwise it was not waited for, and a Welcome says so.
    if (attempt_->reported != WorkerPhase::kRunning && !attempt_->loss) attempt_.reset();
  }
  if (!last_report_ || last_report_->attempt <= ended.attempt.attempt) last_report_ = ended.attempt;
  out_.add(RecordAttempt{std::move(ended.attempt)});
  if (ended.say_ready) readiness_ = Readiness::kAsked;
}

void Node::on_ending(const Ending& ending) {
  if (!ending.recorded) unrecorded_ = ending;
  if (attempt_ && attempt_->workers.phase == WorkerPhase::kSucceeded &&
      ending.verdict.outcome == report::Outcome::kSucceeded &&
      ending.attempts == attempt_->start.attempt + 1) {
    attempt_->loss.reset();
    conclude_alone();
  } else if (attempt_) {
    // Only workers that were already stopping in the job's last attempt may finish what they write.
    attempt_->superseded = attempt_->superseded || attempt_->order < Order::kStop ||
                           ending.attempts > attempt_->start.attempt + 1;
    if (!attempt_->concluded) abandon(Loss::kEvicted);
  }
  verdict_ = ending.verdict;
}

void Node::set_connected(bool connected) {
  if (std::exchange(connected_, connected) && !connected) cut_off_at_ = out_.now;
}

void Node::lose_coordinator(const std::string& where, bool in_doubt, std::optional<report::Cause> cause) {
  if (verdict_) return;
  lease_until_ = -kNever;
  readiness_ = Readiness::kNotAsked;
  if (attempt_ && !attempt_->loss) {
    attempt_->coordinator = where;
    attempt_->vouched_for = !in_doubt;
    if (!attempt_->cause) attempt_->cause = std::move(cause);
    abandon(Loss::kCoordinatorGone);
  }
}

void Node::give_up(Verdict verdict, bool superseded) {
  if (verdict_) return;
  if (attempt_) {
    attempt_->superseded = attempt_->superseded || superseded;
    abandon(superseded ? Loss::kEvicted : Loss::kCoordinatorSilent);
  }
  verdict_ = std::move(verdict);
}

void Node::observe(int survey) {
  if (!attempt_ || attempt_->order == Order::kNone) return;
  Attempt& attempt = *attempt_;
  // The answer to a passing survey is not kept, so it does not count as news of the phase.
  if (survey == 0) attempt.reported = attempt.workers.phase;
  const bool in_full = attempt.workers.any_failed || attempt.order >= Order::kStop || attempt.watched;
  Observed observed{attempt.start.attempt, attempt.reported, survey, evidence(in_full)};
  if (attempt.loss) observed.evidence.lost = "it took its coordinator for gone";
  send(std::move(observed));
}

report::NodeEvidence Node::evidence(bool in_full) const {
  report::NodeEvidence node = setup_.evidence(in_full);
  if (leave_) node.stop_signal = leave_->signal_for_report();
  return node;
}

void Node::send(Up message) {
  if (!verdict_) messages_.push_back(std::move(message));
}

}  // namespace dtrain::rendezvous
