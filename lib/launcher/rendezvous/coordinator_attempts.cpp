// When an attempt starts, when it is stopped, and whether another follows.

#include <cmath>
#include <csignal>

#include <fmt/format.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/rendezvous/coordinator.hpp"
#include "dtrain/launcher/report/text.hpp"

namespace dtrain::rendezvous {
namespace {

using report::Kind;
using report::Outcome;

constexpr double kNoticeIntervalSeconds = 5;
/// Lets nodes that arrive together cost one resize.
constexpr double kNewcomerSeconds = 0.25;
constexpr double kFirstBackoffSeconds = 0.25;
constexpr size_t kHistoryAttempts = 16;

/// Whether something outside the job ended the attempt, so that trying again at once is no vicious circle.
bool came_from_outside(const report::Cause& cause) {
  return cause.kind == Kind::kNodeLost || cause.kind == Kind::kPreempted ||
         (cause.kind == Kind::kSignal && cause.exit_code == 128 + SIGKILL);
}

}  // namespace

void Coordinator::gather() {
  if (!job_started_ || (empty() && history_.empty())) return;
  for (const auto& [id, node] : roster_) {
    if (rules_.fixed_ranks && node.ready && !node.unhealthy.empty()) {
      finish({.reason = fmt::format("the health check on {} {}", node.join.host, node.unhealthy)});
      return;
    }
  }
  const std::vector<const Node*> nodes = roster_.choose(rules_);
  if (may_start(nodes.size())) {
    start(nodes);
  } else {
    wait_for_nodes();
  }
}

bool Coordinator::may_start(size_t ready) {
  if (std::cmp_less(ready, rules_.min_nodes)) {
    gathering_.enough_since.reset();
    return false;
  }
  if (!gathering_.enough_since) gathering_.enough_since = turn_.now;
  // A node that is still clearing up or checking its health is worth the wait, up to a point.
  const bool full = std::cmp_equal(ready, rules_.max_nodes);
  const auto awaited = [&](const Node& node) {
    return node.reachable() && !node.leave && !node.ready && (!full || node.last_rank);
  };
  if (roster_.count(awaited) > 0 && !turn_.reached(*gathering_.enough_since + rules_.join_timeout)) {
    return false;
  }
  const bool all_here = roster_.count([](const Node& node) { return node.ready; }) >= gathering_.expected;
  return (all_here || turn_.reached(*gathering_.enough_since + gathering_.last_call)) &&
         turn_.reached(gathering_.not_before);
}

void Coordinator::wait_for_nodes() {
  if (!gathering_.enough_since && turn_.reached(gathering_.since + rules_.join_timeout)) {
    const auto& cause = history_.empty() ? std::nullopt : history_.back().diagnosis.root_cause;
    finish({.exit_code = cause ? cause->exit_code : 1,
            .reason = fmt::format("gave up after {}: {}", duration_text(rules_.join_timeout),
                                  roster_.attendance(rules_))});
    return;
  }
  const bool short_of_nodes = !enough_nodes() || std::cmp_less(roster_.size(), gathering_.expected);
  if (!short_of_nodes || !turn_.reached(gathering_.next_notice)) return;
  if (std::string attendance = roster_.attendance(rules_); attendance != gathering_.attendance) {
    gathering_.attendance = std::move(attendance);
    gathering_.next_notice = turn_.now + kNoticeIntervalSeconds;
    const double left = gathering_.enough_since ? *gathering_.enough_since + gathering_.last_call - turn_.now
                                                : gathering_.since + rules_.join_timeout - turn_.now;
    notify(fmt::format("waiting up to {} for nodes: {}", duration_text(left), gathering_.attendance));
  }
}

void Coordinator::start(const std::vector<const Node*>& nodes) {
  ++job_.attempts;
  job_.nodes = static_cast<int>(nodes.size());
  job_.seconds = turn_.now - *job_started_;
  attempt_.emplace(turn_, rules_, job_, nodes, host_node_);

  std::vector<NodeId> spares;
  for (auto& [id, node] : roster_) {
    if (attempt_->has(id)) continue;
    if (node.suspect() && node.last_rank) {
      notify(fmt::format("{} is set aside: it caused {} failures", node.join.host, node.failures_caused));
    } else if (node.usable() && !node.suspect()) {
      spares.push_back(id);
    }
    node.last_rank.reset();
  }
  if (!spares.empty()) turn_.send(std::move(spares), Notice{kSpareNotice});
  for (int rank = 0; const Node* node : nodes) roster_.find(node->join.node)->last_rank = rank++;
}

void Coordinator::supervise() {
  const std::optional<report::Diagnosis> diagnosis = attempt_->examine();
  if (attempt_->stopping() || attempt_->all_succeeded()) return;

  if (const Node* leaving = leaver(); leaving != nullptr || stop_request_) {
    attempt_->stop({.may_go_on = !stop_request_ && (enough_nodes() || restarts_left()),
                    .reason = stop_request_ ? "the job was told to stop"
                                            : fmt::format("{} was told to stop", leaving->join.host)});
  } else if (diagnosis) {
    const report::Cause cause = diagnosis->root_cause.value_or(report::Cause{});
    Stop stop{.may_go_on = restarts_left() && !cause.permanent,
              .reason = report::headline(cause, attempt_->evidence().nodes),
              .culprits = cause.ranks};
    for (const report::Cause& other : diagnosis->other_causes) {
      stop.culprits.insert(stop.culprits.end(), other.ranks.begin(), other.ranks.end());
    }
    attempt_->stop(std::move(stop));
  } else if (const Node* joined = newcomer()) {
    resize_note_ = fmt::format("{} joined", joined->join.host);
    attempt_->stop({.may_go_on = true, .reason = resize_note_});
  }
  if (attempt_->stopping()) drop_absent_nodes();
}

bool Coordinator::holds_up(const NodeId& node) const {
  // The store goes with the coordinator's own node, whether or not that runs workers.
  return attempt_ &&
         (node == host_node_ || attempt_->needs(node) || (attempt_->has(node) && attempt_->stopping()));
}

const Node* Coordinator::leaver() {
  for (const auto& [id, node] : roster_) {
    if (node.leave && holds_up(id)) {
      return &node;
    }
  }
  return nullptr;
}

const Node* Coordinator::newcomer() {
  const auto waiting = std::ranges::find_if(roster_, [this](const auto& entry) {
    const Node& node = entry.second;
    return node.ready && node.usable() && !node.suspect() && !attempt_->has(entry.first);
  });
  // A job that is finishing gains nothing from growing, and one that is failing will regroup anyway.
  if (waiting == roster_.end() || attempt_->full() || attempt_->any_succeeded() || attempt_->failing()) {
    newcomer_since_.reset();
    return nullptr;
  }
  if (!newcomer_since_) newcomer_since_ = turn_.now;
  return turn_.reached(*newcomer_since_ + kNewcomerSeconds) ? &waiting->second : nullptr;
}

void Coordinator::conclude() {
  const bool succeeded = attempt_->ended_well();
  const bool progressed = attempt_->progressed();
  const Node* leaving = succeeded ? nullptr : leaver();
  report::Attempt record = attempt_->conclude();
  auto& cause = record.diagnosis.root_cause;
  record.note = std::exchange(resize_note_, {});
  if (!record.note.empty() && (!cause || cause->kind != Kind::kNodeLost)) {
    // Whatever ranks did as their peers were stopped, the resize is the reason.
    record.diagnosis = {.stopped = record.diagnosis.stopped};
  }
  if (leaving != nullptr && rules_.max_nodes > 1) {
    record.note = fmt::format("{} was told to stop", leaving->join.host);
  }

  const auto verdict = succeeded ? Verdict{Outcome::kSucceeded, 0} : judge(record, leaving);
  if (cause) hold_against(*cause);
  fruitless_attempts_ = cause && !progressed && !came_from_outside(*cause) ? fruitless_attempts_ + 1 : 0;
  attempt_.reset();
  newcomer_since_.reset();
  for (auto& [id, node] : roster_) node.ready = false;
  turn_.send(roster_.ids(), Ended{record, job_.restarts, /*say_ready=*/!verdict});
  history_.push_back(std::move(record));
  if (history_.size() > kHistoryAttempts) history_.pop_front();
  if (verdict) return finish(*verdict);

  const double backoff =
      fruitless_attempts_ < 2
          ? 0
          : std::min(rules_.max_backoff, std::ldexp(kFirstBackoffSeconds, fruitless_attempts_ - 2));
  gathering_ = {.since = turn_.now, .not_before = turn_.now + backoff, .next_notice = turn_.now};
  if (backoff >= 1) {
    notify(fmt::format("{} attempts in a row failed before making progress; waiting {}", fruitless_attempts_,
                       duration_text(backoff)));
  }
}

std::optional<Verdict> Coordinator::judge(const report::Attempt& attempt, const Node* leaving) {
  if (stop_request_) return Verdict{Outcome::kStopped, 128 + stop_request_->signal};
  const auto& cause = attempt.diagnosis.root_cause;
  if (leaving != nullptr) {
    if (enough_nodes()) return std::nullopt;
    const bool replaceable = leaving->leave->preempted || rules_.min_nodes < rules_.max_nodes;
    if (!replaceable || !restarts_left() ||
        roster_.count([](const Node& node) { return node.usable(); }) == 0) {
      return Verdict{Outcome::kStopped, 128 + leaving->leave->signal};
    }
  } else if (!cause && !attempt.note.empty()) {
    return std::nullopt;
  } else if (cause && cause->kind == Kind::kPreempted) {
    return Verdict{Outcome::kStopped, cause->exit_code};
  } else if (!restarts_left() || (cause && cause->permanent)) {
    return Verdict{Outcome::kFailed, cause ? cause->exit_code : 1};
  }
  ++job_.restarts;
  return std::nullopt;
}

void Coordinator::hold_against(const report::Cause& cause) {
  if (attempt_->size() == 1 || cause.kind == Kind::kPreempted) return;
  if (const auto id = attempt_->node_holding(cause.ranks)) {
    if (Node* node = roster_.find(*id)) ++node->failures_caused;
  }
}

}  // namespace dtrain::rendezvous
