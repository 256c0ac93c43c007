// The coordinator's inputs, and what it does about nodes that go. Who may join is in
// coordinator_admission.cpp, and attempts are in coordinator_attempts.cpp.

#include "dtrain/launcher/rendezvous/coordinator.hpp"

#include <fmt/format.h>

#include "dtrain/common/overloaded.hpp"
#include "dtrain/common/phrases.hpp"
#include "live_attempt.hpp"

namespace dtrain::rendezvous {
namespace {

using Activity = NodeRecord::Activity;

/// A decision looks at every node. Spacing decisions by this much a node keeps the total work linear.
constexpr double kDecisionSecondsPerNode = 5e-6;
/// How long a node that the job needs has to come back after its connection was closed.
constexpr double kReconnectSeconds = 1;

}  // namespace

Coordinator::Coordinator(Setup setup, double now)
    : setup_(std::move(setup)),
      created_at_(now),
      job_{.launch = setup_.id, .term = setup_.term, .address = setup_.address} {}

Coordinator::~Coordinator() = default;

void Coordinator::receive(const NodeId& from, Up message, double now) {
  out_.now = now;
  if (const auto* rival = std::get_if<Announce>(&message)) {
    const bool can_move = setup_.names_successor || !setup_.address.empty();
    if (can_move && rival->job_id == rules_.job_id && rival->term > setup_.term) {
      step_down(rival->address, now);
    }
    return;
  }
  NodeRecord* node = roster_.find(from);
  if (node == nullptr) {
    if (auto* join = std::get_if<Join>(&message)) admit(std::move(*join));
    return;
  }
  const auto to_link_test = [&](const auto& answer) {
    if (LinkTest* test = attempt_ ? attempt_->link_test() : nullptr) test->receive(from, answer);
  };
  const auto to_speed_watch = [&](auto& news) {
    if (attempt_) attempt_->tell_straggler_detector(from, std::move(news));
  };
  std::visit(Overloaded{
                 [&](Join& join) {
                   node->join.busy = join.busy;
                   node->join.address = std::move(join.address);
                   // While this process was paused, the node may have ended the attempt under another
                   // coordinator. A reminder would then make it run that attempt a second time.
                   if (attempt_ && join.done && join.last_attempt == job_.attempts - 1) {
                     attempt_->lose(*node, "it had given up on the coordinator");
                   }
                   welcome(*node);
                 },
                 [&](Ready& ready) { on_ready(*node, std::move(ready)); },
                 [&](Observed& observed) {
                   if (attempt_) attempt_->observe(from, std::move(observed));
                 },
                 [&](Stalled& stalled) {
                   if (attempt_) attempt_->stalled(stalled);
                 },
                 [&](Quiet& quiet) {
                   if (attempt_) attempt_->note_quiet(from, quiet);
                 },
                 [&](Timings& timings) { to_speed_watch(timings); },
                 [&](Profiled& profiled) { to_speed_watch(profiled); },
                 [&](Leave& leave) { on_leave(*node, leave); },
                 [&](Query& query) {
                   if (attempt_) {
                     attempt_->query(from, query);
                   } else {
                     out_.send({from}, Answer{query.id});
                   }
                 },
                 [&](PortOpen& port) { to_link_test(port); },
                 [&](LinksTested& result) { to_link_test(result); },
                 [](Announce&) {},
             },
             message);
}

void Coordinator::on_ready(NodeRecord& node, Ready ready) {
  if (attempt_ && attempt_->has(node.id())) return;  // It crossed the node's Start.
  if (!attempt_ && !finished_ && ready.last_attempt && ready.last_attempt->attempt >= concluded()) {
    history_.push_back(std::move(*ready.last_attempt));
    out_.send(roster_.ids(), Ended{history_.back()});
  }
  if (!ready.unhealthy.empty() && node.unhealthy.empty() && !rules_.fixed_ranks) {
    notify(fmt::format("{} is set aside: its health check {}", node.join.host, ready.unhealthy));
  }
  node.activity = Activity::kReady;
  node.unhealthy = std::move(ready.unhealthy);
}

void Coordinator::on_leave(NodeRecord& node, const Leave& leave) {
  if (leave.whole_job) stop_request_ = leave;
  if (node.leave) return;  // It has joined again.
  node.leave = leave;
  node.dismissal = {report::Outcome::kStopped, 128 + leave.signal};
  if (attempt_) attempt_->note_leave(node.id(), leave);
  if (!departure_ && holds_up(node.id())) {
    departure_ = {leave, fmt::format("{} was told to stop", node.join.host), out_.now};
  }
}

void Coordinator::fell_silent(const NodeId& id, double now) {
  NodeRecord* node = roster_.find(id);
  if (node == nullptr || node->silent_since) return;
  node->silent_since = last_silence_ = now;
  if (published_.can_shrink) last_loss_ = now;
  if (attempt_ && attempt_->needs(id) && !attempt_->stopping() && !(restarts_left() && enough_nodes())) {
    std::vector<NodeId> others = roster_.ids();
    std::erase(others, id);
    out_.send(std::move(others),
              Notice{fmt::format("{} is not answering. The workers keep running; it has {} to return.",
                                 node->join.host, duration_text(rules_.join_timeout))});
  }
}

void Coordinator::heard_again(const NodeId& id) {
  if (NodeRecord* node = roster_.find(id)) node->silent_since.reset();
}

void Coordinator::disconnected(const NodeId& id, double now) {
  NodeRecord* node = roster_.find(id);
  if (node == nullptr) return;
  node->closed_since = now;
  if (restarts_left()) last_loss_ = now;
}

int Coordinator::peers_heard() const {
  return roster_.count([this](auto& node) { return node.reachable() && node.id() != setup_.host_node; });
}

std::vector<Delivery> Coordinator::advance(double now) {
  out_.now = now;
  out_.wake = kNever;
  if (!finished_ && out_.reached(next_decision_)) {
    next_decision_ =
        now + kDecisionSecondsPerNode * static_cast<double>(std::max<size_t>(roster_.size(), 1) - 1);
    decide();
  }
  return std::exchange(out_.deliveries, {});
}

void Coordinator::decide() {
  proposal_.reset();
  drop_absent_nodes();
  if (in_minority()) {
    yielded_ = true;
    return step_down("", out_.now);
  }
  if (attempt_) supervise();
  if (!finished_ && attempt_ && attempt_->over()) conclude();
  if (!finished_) dismiss_nodes();
  if (!finished_ && !attempt_) gather();
  if (!finished_) publish();
  permit_.reset();
}

void Coordinator::drop_absent_nodes() {
  std::vector<NodeRecord*> absent;
  for (auto& [id, node] : roster_) {
    if (!node.reachable()) absent.push_back(&node);
  }
  const bool dispensable = !absent.empty() && restarts_left() && enough_nodes();
  for (NodeRecord* node : absent) {
    const NodeId id = node->id();
    if (attempt_ && attempt_->has(id)) {
      if (!(dispensable && attempt_->needs(id)) && !must_give_up_on(*node)) continue;
      evict(*node);
    }
    // A silent node stays listed, so that its open connection brings it the news when it can.
    if (node->closed_since) roster_.remove(id);
  }
}

bool Coordinator::must_give_up_on(const NodeRecord& node) {
  if (node.closed_since) return node.leave || out_.reached(*node.closed_since + kReconnectSeconds);
  // Once a worker has failed, the attempt is lost whether or not the node returns.
  return attempt_->stopping() || out_.reached(*node.silent_since + rules_.join_timeout);
}

void Coordinator::evict(NodeRecord& node) {
  if (attempt_->needs(node.id()) && !node.leave) {
    add_strike(job_, node, node.closed_since ? Strike::Kind::kFailure : Strike::Kind::kSilence,
               job_seconds());
  }
  attempt_->lose(node, node.closed_since ? "its launcher died" : "it stopped answering");
  node.last_rank.reset();
  node.activity = Activity::kBusy;
  send_welcome(node, Welcome::Standing::kSuperseded);
}

void Coordinator::dismiss_nodes() {
  if (stop_request_) {
    if (!attempt_) finish({report::Outcome::kStopped, 128 + stop_request_->signal});
    return;
  }
  std::vector<const NodeRecord*> going;
  for (const auto& [id, node] : roster_) {
    // Its workers may be saving, and the next attempt must not start beside them.
    const bool saving = node.activity == Activity::kBusy && node.reachable();
    // A node that took over while it was leaving stays until the others have come, to tell them where to go.
    const bool awaits_others = id == setup_.host_node && node.dismissal && !regrouped();
    if (node.dismissal && !holds_up(id) && !saving && !awaits_others) going.push_back(&node);
  }
  const bool others_stay = job_.attempts > 0 && roster_.size() > going.size();
  bool host_left = false;
  for (const NodeRecord* node : going) {
    const NodeId id = node->id();
    Verdict verdict = *node->dismissal;
    if (verdict.reason.empty() && others_stay) verdict.reason = "this node has left the job";
    out_.send({id}, std::move(verdict));
    if (attempt_) attempt_->lose(*node, "it left");
    host_left = host_left || id == setup_.host_node;
    roster_.remove(id);
  }
  if (!host_left) return;
  publish();
  out_.send(roster_.ids(), Handover{.in_order = true});
  finished_ = true;
}

/// Whether the nodes that it cannot reach are enough for the job, and those that it can are not. It may be
/// the one that is cut off, and its lock keeps them from going on.
bool Coordinator::in_minority() {
  if (!setup_.may_yield || job_.attempts == 0 || !job_.can_go_on(rules_) || enough_nodes() || !regrouped()) {
    return false;
  }
  const int unheard = has_started_
                          ? roster_.count([](auto& node) { return node.silent_since && !node.dismissal; })
                          : members_expected() - roster_.count(&NodeRecord::was_member);
  return unheard >= rules_.min_nodes;
}

void Coordinator::name_successors(Update& update) {
  constexpr size_t kLineLength = 4;
  std::vector<const NodeRecord*> line;
  for (const auto& [id, node] : roster_) {
    if (node.usable() && id != setup_.host_node) line.push_back(&node);
  }
  const bool enough = std::cmp_greater_equal(line.size(), rules_.min_nodes);
  const auto end = line.begin() + static_cast<ptrdiff_t>(std::min(line.size(), kLineLength));
  std::ranges::partial_sort(line, end, {},
                            [](auto* node) { return std::pair(node->port_unfit, node->seniority); });
  line.erase(end, line.end());

  // Two nodes must never both take themselves for the successor. So one keeps that part until it has gone, or
  // has been silent for longer than its lease, without which it does not take over. One whose port is unfit
  // could not have led the others anyway.
  const NodeRecord* successor = roster_.find(successor_);
  if (successor == nullptr || !successor->reachable() || successor->port_unfit) {
    successor = line.empty() ? nullptr : line.front();
  }
  successor_ = successor != nullptr ? successor->id() : "";
  // A job that must wait for a replacement waits at its endpoint, where that will look.
  if (!enough) return;
  update.successor = successor->join.address;
  for (const NodeRecord* node : line) {
    if (node != successor && !node->join.address.empty()) update.next_in_line.push_back(node->join.address);
  }
}

void Coordinator::reject_successor(const std::string& address) {
  NodeRecord* successor = roster_.find(successor_);
  if (successor != nullptr && successor->join.address == address && !successor->join.listens) {
    successor->port_unfit = true;
  }
}

void Coordinator::publish() {
  const NodeRecord* host = roster_.find(setup_.host_node);
  Update update{.job = job_,
                .can_shrink = restarts_left() && usable_nodes() > rules_.min_nodes,
                .leaving = host != nullptr && host->leave};
  if (setup_.names_successor) name_successors(update);
  if (update == published_) return;
  published_ = update;
  update.job.seconds = job_seconds();
  out_.send(roster_.ids(), std::move(update));
}

void Coordinator::step_down(const std::string& address, double now) {
  out_.now = now;
  if (std::exchange(finished_, true)) return;
  Handover handover{.address = address};
  if (attempt_) {
    // Having lost every other node, it has more likely been cut off itself.
    if (peers_heard() > 0) handover.cause = report::diagnose(attempt_->evidence()).root_cause;
    const bool whole = roster_.count([this](auto& node) {
      return attempt_->has(node.id()) && node.reachable();
    }) == job_.nodes;
    if (whole && !handover.cause && job_.sequel == Sequel::kRestart) job_.sequel = Sequel::kFreeRestart;
  }
  setup_.names_successor = false;
  publish();
  out_.send(roster_.ids(), std::move(handover));
}

void Coordinator::finish(Verdict verdict) {
  finished_ = true;
  setup_.endings.push_back({job_.launch, rules_.job_id, setup_.term, job_.attempts, std::move(verdict)});
  out_.send(roster_.ids(), setup_.endings.back());
}

}  // namespace dtrain::rendezvous
