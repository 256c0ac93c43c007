// When an attempt starts, when it is stopped, and whether another follows.

#include <cmath>
#include <csignal>
#include <tuple>

#include <fmt/format.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/rendezvous/coordinator.hpp"
#include "dtrain/launcher/report/diagnosis/wording.hpp"
#include "live_attempt.hpp"

namespace dtrain::rendezvous {
namespace {

using report::Kind;
using report::Outcome;
using Activity = NodeRecord::Activity;

constexpr double kNoticeIntervalSeconds = 5;
/// Lets nodes that arrive together cost one resize.
constexpr double kNewcomerSeconds = 0.25;
/// Several times as long as a coordinator takes to announce itself, or a node to look for one again.
constexpr double kRivalSeconds = 1.5;
/// How long Slurm's own signal has to reach the other nodes, whose workers would otherwise get two.
constexpr double kStepSignalSeconds = 0.5;
constexpr double kFirstBackoffSeconds = 0.25;
constexpr size_t kHistoryAttempts = 16;

/// Whether something outside the job ended the attempt, so that trying again at once is no vicious circle.
bool came_from_outside(const report::Cause& cause) {
  return cause.kind == Kind::kNodeLost || cause.kind == Kind::kPreempted || cause.kind == Kind::kHardware ||
         (cause.kind == Kind::kSignal && cause.exit_code == 128 + SIGKILL);
}

}  // namespace

void Coordinator::gather() {
  if (!job_started_ || (roster_.size() == 0 && history_.empty())) return;
  for (const auto& [id, node] : roster_) {
    if (rules_.fixed_ranks && node.ready() && !node.unhealthy.empty()) {
      return finish({.reason = fmt::format("the health check on {} {}", node.join.host, node.unhealthy)});
    }
  }
  // An earlier coordinator left the last attempt unfinished. Once all have come, none knows more of it.
  if (!job_.can_go_on(rules_)) {
    // If none of its members has come, it may well be running still, under a coordinator that has lost etcd.
    const bool is_over = setup_.predecessor_gone || roster_.any(&NodeRecord::was_member);
    if (!regrouped() || (!is_over && !out_.reached(node_wait_.since + rules_.join_timeout))) return;
    return finish(job_.sequel == Sequel::kEnd
                      ? job_.verdict
                      : Verdict{Outcome::kFailed, kNodeLostExitCode, "the job lost its coordinator"});
  }
  const std::vector<const NodeRecord*> nodes = roster_.choose(rules_);
  if (!may_start(nodes.size())) return wait_for_nodes();
  if (job_.attempts == 0 && job_.command.words.empty()) fix_command(nodes);
  JobState next = next_state(nodes);
  // A node may have brought a launch, or later news of it, while etcd was being asked.
  const auto count_of = [](const JobState& state) {
    return std::tie(state.launch, state.attempts, state.restarts);
  };
  if (setup_.address.empty() || (permit_ && count_of(*permit_) == count_of(next))) {
    return start(nodes, next);
  }
  proposal_ = std::move(next);
}

/// Whether each member of an earlier coordinator's last attempt has joined, or has outlived its lease.
bool Coordinator::regrouped() {
  if (has_started_ || job_.attempts == 0) return true;
  return roster_.count(&NodeRecord::was_member) >= members_expected() ||
         out_.reached(node_wait_.since + rules_.silence);
}

bool Coordinator::may_start(size_t ready) {
  if (std::cmp_less(ready, rules_.min_nodes)) {
    node_wait_.enough_since.reset();
    return false;
  }
  if (!node_wait_.enough_since) node_wait_.enough_since = out_.now;
  // A node that is still clearing up or checking its health is worth the wait, up to a point.
  const bool full = std::cmp_equal(ready, rules_.max_nodes);
  const auto awaited = [&](const NodeRecord& node) {
    if (!node.reachable() || node.ready()) return false;
    return node.activity == Activity::kBusy || (!node.dismissal && (!full || node.last_rank));
  };
  if (roster_.any(awaited) && !out_.reached(*node_wait_.enough_since + rules_.join_timeout)) {
    return false;
  }
  if (has_started_) return out_.reached(node_wait_.not_before);

  // All the nodes that the job can take, none of which has run it, are a new launch wherever an old one is.
  const bool new_launch = job_.attempts == 0 && roster_.count(&NodeRecord::ready) >= rules_.max_nodes;
  if (setup_.may_be_redundant && !new_launch && !out_.reached(created_at_ + kRivalSeconds)) return false;
  if (job_.attempts > 0) return regrouped();
  // The nodes of the launch that etcd holds may all be dead. If one lives, it notices its loss and comes.
  if (setup_.recorded.attempts > 0 && !out_.reached(created_at_ + kRivalSeconds)) return false;
  return new_launch || out_.reached(*node_wait_.enough_since + rules_.last_call);
}

void Coordinator::wait_for_nodes() {
  const double patience = job_.attempts > 0 ? rules_.replacement_timeout : rules_.join_timeout;
  if (!node_wait_.enough_since && out_.reached(node_wait_.since + patience)) {
    const auto& cause = history_.empty() ? std::nullopt : history_.back().diagnosis.root_cause;
    return finish({.exit_code = cause ? cause->exit_code : 1,
                   .reason = fmt::format("gave up after {}: {}", duration_text(patience),
                                         roster_.join_status(rules_))});
  }
  const bool in_last_call = job_.attempts == 0 && std::cmp_less(roster_.size(), rules_.max_nodes);
  if ((enough_nodes() && !in_last_call) || !out_.reached(node_wait_.next_notice)) return;
  if (std::string join_status = roster_.join_status(rules_); join_status != node_wait_.join_status) {
    node_wait_.join_status = std::move(join_status);
    node_wait_.next_notice = out_.now + kNoticeIntervalSeconds;
    const double until =
        node_wait_.enough_since ? *node_wait_.enough_since + rules_.last_call : node_wait_.since + patience;
    if (until - out_.now < 0.1) return;
    notify(fmt::format("waiting up to {} for nodes: {}", duration_text(until - out_.now),
                       node_wait_.join_status));
  }
}

JobState Coordinator::next_state(const std::vector<const NodeRecord*>& nodes) const {
  JobState next = job_;
  next.attempts = std::max(job_.attempts, attempts_elsewhere_) + 1;
  if (std::exchange(next.sequel, Sequel::kRestart) == Sequel::kRestart) ++next.restarts;
  next.nodes = static_cast<int>(nodes.size());
  next.host_trains = std::ranges::contains(nodes, setup_.host_node, &NodeRecord::id);
  next.seconds = job_seconds();
  return next;
}

void Coordinator::start(const std::vector<const NodeRecord*>& nodes, const JobState& next) {
  job_ = next;
  job_.seconds = 0;  // It is filled in on sending, so that time alone is no change to publish.
  has_started_ = true;
  last_loss_ = -kNever;
  publish();
  attempt_ = std::make_unique<LiveAttempt>(out_, rules_, next, nodes, setup_.host_node);

  std::vector<NodeId> spares;
  for (auto& [id, node] : roster_) {
    if (attempt_->has(id)) continue;
    if (node.suspect() && node.last_rank) {
      notify(fmt::format("{} is set aside: {}", node.join.host, node.suspicion));
    } else if (node.usable() && !node.suspect()) {
      spares.push_back(id);
    }
    node.last_rank.reset();
  }
  if (!spares.empty()) out_.send(std::move(spares), Notice{kSpareNotice});
  for (int rank = 0; const NodeRecord* node : nodes) {
    if (rules_.fixed_ranks) commands_by_rank_[rank] = node->join.command;
    roster_.find(node->id())->last_rank = rank++;
  }
}

void Coordinator::supervise() {
  const std::optional<report::Diagnosis> diagnosis = attempt_->examine();
  if (attempt_->stopping() || attempt_->all_succeeded()) {
    if (stop_request_) judge(std::nullopt);
    return;
  }
  if (departure_ || stop_request_) {
    const auto stays = [this](const NodeRecord& node) { return attempt_->needs(node.id()) && !node.leave; };
    const bool others_follow = departure_ && departure_->leave.in_step && roster_.any(stays);
    stop_reason_ = StopReason::kLeave;
    if (others_follow && !out_.reached(departure_->time + kStepSignalSeconds)) return judge(std::nullopt);
    const std::string note = departure_ ? departure_->note : "";
    stop({.reason = stop_request_ ? "the job was told to stop" : note,
          .cause = report::diagnose(attempt_->evidence()).root_cause,
          .note = rules_.max_nodes > 1 ? note : ""});
  } else if (diagnosis) {
    const report::Cause cause = diagnosis->root_cause.value_or(report::Cause{});
    Stop order{.reason = report::headline(cause, attempt_->evidence().nodes),
               .culprits = cause.ranks,
               .cause = diagnosis->root_cause};
    for (const report::Cause& other : diagnosis->other_causes) {
      order.culprits.insert(order.culprits.end(), other.ranks.begin(), other.ranks.end());
    }
    stop_reason_ = StopReason::kFailure;
    stop(std::move(order));
  } else if (const NodeRecord* joined = newcomer()) {
    const std::string note = fmt::format("{} joined", joined->join.host);
    stop_reason_ = StopReason::kNewcomer;
    stop({.reason = note, .note = note});
  }
}

void Coordinator::stop(Stop stop) {
  stop_note_ = stop.note;
  judge(stop.cause);
  if (in_doubt_ && job_.sequel != Sequel::kEnd) return step_down("", out_.now);
  // The nodes learn what is to follow before they stop, since this launcher may not live until they have.
  publish();
  stop.may_go_on = job_.sequel != Sequel::kEnd;
  attempt_->stop(std::move(stop));
  drop_absent_nodes();
}

bool Coordinator::holds_up(const NodeId& node) const {
  // The store goes with the coordinator's own node, whether or not that runs workers.
  return attempt_ &&
         (node == setup_.host_node || attempt_->needs(node) || (attempt_->has(node) && attempt_->stopping()));
}

const NodeRecord* Coordinator::newcomer() {
  const auto waiting = std::ranges::find_if(roster_, [this](const auto& entry) {
    const NodeRecord& node = entry.second;
    return node.ready() && node.usable() && !node.suspect() && !attempt_->has(entry.first);
  });
  // A job that is finishing gains nothing from growing, and one that is failing will regroup anyway. So will
  // one that waits for a member, and stopping it now would charge the newcomer's arrival with that loss.
  const auto absent = [this](const NodeRecord& node) {
    return !node.reachable() && attempt_->has(node.id());
  };
  if (waiting == roster_.end() || attempt_->full() || attempt_->any_succeeded() || attempt_->failing() ||
      roster_.any(absent)) {
    newcomer_since_.reset();
    return nullptr;
  }
  if (!newcomer_since_) newcomer_since_ = out_.now;
  return out_.reached(*newcomer_since_ + kNewcomerSeconds) ? &waiting->second : nullptr;
}

void Coordinator::conclude() {
  const bool succeeded = attempt_->ended_well();
  report::Attempt record = attempt_->conclude();
  auto& cause = record.diagnosis.root_cause;
  record.note = std::exchange(stop_note_, {});
  if (!succeeded && stop_reason_ == StopReason::kNewcomer && (!cause || cause->kind != Kind::kNodeLost)) {
    // Whatever ranks did as their peers were stopped, the resize is the reason.
    record.diagnosis = {.stopped = record.diagnosis.stopped};
  }
  if (departure_ && !succeeded && rules_.max_nodes > 1 && (!cause || cause->kind == Kind::kPreempted)) {
    record.note = departure_->note;
  }

  if (succeeded) {
    job_.sequel = Sequel::kEnd;
    job_.verdict = {Outcome::kSucceeded, 0};
  } else {
    judge(cause);
  }
  if (attempt_->progressed()) {
    for (auto& [id, node] : roster_) node.on_trial = false;
  }
  if (cause) hold_against(*cause);
  if (cause && cause->kind == Kind::kHardware) set_aside_faulty(record.diagnosis);
  fruitless_attempts_ =
      cause && !attempt_->progressed() && !came_from_outside(*cause) ? fruitless_attempts_ + 1 : 0;
  attempt_.reset();
  departure_.reset();
  newcomer_since_.reset();
  for (auto& [id, node] : roster_) node.activity = std::min(node.activity, Activity::kPreparing);
  const bool goes_on = job_.sequel != Sequel::kEnd;
  if (goes_on) {
    if (std::exchange(job_.sequel, Sequel::kPaid) == Sequel::kRestart) ++job_.restarts;
    publish();
  }
  out_.send(roster_.ids(), Ended{record, /*say_ready=*/goes_on});
  history_.push_back(std::move(record));
  if (history_.size() > kHistoryAttempts) history_.pop_front();
  if (!goes_on) return finish(job_.verdict);

  const double backoff =
      fruitless_attempts_ < 2
          ? 0
          : std::min(rules_.max_backoff, std::ldexp(kFirstBackoffSeconds, fruitless_attempts_ - 2));
  node_wait_ = {.since = out_.now, .not_before = out_.now + backoff, .next_notice = out_.now};
  if (backoff >= 1) {
    notify(fmt::format("{} attempts in a row failed before making progress; waiting {}", fruitless_attempts_,
                       duration_text(backoff)));
  }
}

/// Decides the sequel of the live attempt: once as it is stopped, and again with all its evidence. It spends
/// nothing. An end, once the nodes have been told of it, stays an end, since some may already have exited.
/// Settles what follows the attempt that has just ended: the job's end, a restart that is paid for, or a free
/// one.
///
/// Nodes that were told of an end may have acted on it, so it stands; only its verdict is still open.
void Coordinator::judge(const std::optional<report::Cause>& cause) {
  const bool told_end = job_.sequel == Sequel::kEnd;
  const auto end = [this](Outcome outcome, int exit_code) {
    job_.sequel = Sequel::kEnd;
    job_.verdict = {outcome, exit_code};
  };
  if (stop_request_) return end(Outcome::kStopped, 128 + stop_request_->signal);

  // A failure is paid for even if a node is told to stop while it is being dealt with.
  const bool failed = stop_reason_ == StopReason::kFailure
                          ? !departure_ || (cause && cause->kind != Kind::kPreempted)
                          : stop_reason_ == StopReason::kNewcomer && cause && !departure_;
  bool costs = failed;
  if (failed && cause && cause->kind == Kind::kPreempted) return end(Outcome::kStopped, cause->exit_code);
  const std::set<NodeId> newcomers =
      failed && cause && !told_end ? failed_newcomers(*cause) : std::set<NodeId>();
  // An exception in a newcomer's start-up is most often its own installation's, and no cost of the job's.
  if (!newcomers.empty() && (turns_away(newcomers, *cause) || cause->kind == Kind::kException)) {
    costs = false;
  } else if (failed && (told_end || !restarts_left() || (cause && cause->permanent))) {
    return end(Outcome::kFailed, cause ? cause->exit_code : 1);
  }
  // A node's leaving is free while enough remain. Otherwise the job pays a restart to wait for a replacement,
  // if one is to be expected: a scheduler brings back what it preempts, and an elastic job takes newcomers.
  if (departure_ && (told_end || !enough_nodes())) {
    const bool replaceable = departure_->leave.preempted || rules_.min_nodes < rules_.max_nodes;
    if (told_end || !replaceable || !restarts_left() || usable_nodes() == 0) {
      return end(Outcome::kStopped, 128 + departure_->leave.signal);
    }
    costs = true;
  }
  if (!told_end) job_.sequel = costs ? Sequel::kRestart : Sequel::kFreeRestart;
}

/// The culprits, if all of them have only just joined a running job and failed before it made progress.
std::set<NodeId> Coordinator::failed_newcomers(const report::Cause& cause) const {
  if (job_.attempts == 1 || attempt_->progressed() || came_from_outside(cause)) return {};
  std::set<NodeId> culprits = attempt_->nodes_holding(cause.ranks);
  const auto is_new = [this](const NodeId& node) { return attempt_->is_newcomer(node); };
  if (culprits.size() == attempt_->size() || !std::ranges::all_of(culprits, is_new)) culprits.clear();
  return culprits;
}

/// They get a second try, unless it could not help or the job could not pay for it.
bool Coordinator::turns_away(const std::set<NodeId>& newcomers, const report::Cause& cause) {
  const auto had_one = [this](const NodeId& id) {
    return roster_.contains(id) && roster_.find(id)->on_trial;
  };
  return cause.permanent || !restarts_left() || std::ranges::any_of(newcomers, had_one);
}

/// What most nodes see at once, as when a switch fails, is none of theirs.
void Coordinator::set_aside_faulty(const report::Diagnosis& diagnosis) {
  std::set<NodeId> faulty = attempt_->nodes_holding(diagnosis.root_cause->ranks);
  for (const report::Cause& other : diagnosis.other_causes) {
    if (other.kind == Kind::kHardware) faulty.merge(attempt_->nodes_holding(other.ranks));
  }
  if (faulty.size() > 1 && 2 * faulty.size() > attempt_->size()) return;
  for (const NodeId& id : faulty) {
    if (NodeRecord* node = roster_.find(id)) add_strike(job_, *node, Strike::Kind::kHardware, job_seconds());
  }
}

void Coordinator::hold_against(const report::Cause& cause) {
  const auto strike = [this](const NodeId& id, Strike::Kind kind) {
    if (NodeRecord* node = roster_.find(id)) add_strike(job_, *node, kind, job_seconds());
  };
  for (const auto& [id, how] : attempt_->cut_off()) strike(id, Strike::Kind::kBrokenLinks);
  // A node that was lost has its strike from its eviction.
  if (attempt_->size() == 1 || cause.kind == Kind::kPreempted || cause.kind == Kind::kNodeLost ||
      cause.kind == Kind::kHardware) {
    return;
  }
  const std::set<NodeId> broken =
      stop_reason_ == StopReason::kFailure ? failed_newcomers(cause) : std::set<NodeId>();
  const bool for_good = turns_away(broken, cause);
  for (const NodeId& id : broken) {
    if (!roster_.contains(id)) continue;
    NodeRecord& node = *roster_.find(id);
    node.on_trial = true;
    if (!for_good) continue;
    notify(fmt::format("{} is turned away: its workers failed as soon as it had joined", node.join.host));
    node.dismissal = {Outcome::kFailed, cause.exit_code,
                      "this node failed on joining; the job goes on without it"};
  }
  const std::set<NodeId> culprits = attempt_->nodes_holding(cause.ranks);
  if (broken.empty() && (culprits.size() > 1 || !report::may_be_hosts_fault(cause))) return;
  for (const NodeId& id : culprits) strike(id, Strike::Kind::kFailure);
}

}  // namespace dtrain::rendezvous
