// The coordinator's inputs and its membership decisions. Those about attempts are in
// coordinator_attempts.cpp.

#include "dtrain/launcher/rendezvous/coordinator.hpp"

#include <fmt/format.h>

#include "dtrain/common/overloaded.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/report/text.hpp"

namespace dtrain::rendezvous {
namespace {

/// A decision looks at every node. Spacing decisions by this much a node keeps the total work linear.
constexpr double kDecisionSecondsPerNode = 5e-6;
/// How long a node that the job needs has to come back after its connection was closed.
constexpr double kReconnectSeconds = 1;
constexpr double kFirstNoticeSeconds = 1;
/// After a change of coordinator, how long survivors have to find the new one.
constexpr double kRegroupSeconds = 2;

}  // namespace

Coordinator::Coordinator(std::string id, NodeId host_node)
    : id_(std::move(id)), host_node_(std::move(host_node)), job_{.launch = id_} {}

void Coordinator::adopt(const Past& past, double now) {
  if (attempt_ || past.attempts == 0) return;
  if (past.attempts > job_.attempts) {
    job_ = {.launch = past.launch, .attempts = past.attempts, .restarts = job_.restarts, .nodes = past.nodes};
    job_started_ = now - past.seconds;
    gathering_.expected = past.nodes - 1;
    gathering_.last_call = kRegroupSeconds;
  }
  if (past.launch == job_.launch) job_.restarts = std::max(job_.restarts, past.restarts);
}

void Coordinator::receive(const NodeId& from, Up message, double now) {
  turn_.now = now;
  Node* node = roster_.find(from);
  if (node == nullptr) {
    // A stranger to a finished job is likely the next job's, and must not take this one's verdict.
    if (auto* join = std::get_if<Join>(&message); join != nullptr && !finished_) admit(std::move(*join));
    return;
  }
  std::visit(Overloaded{
                 [&](Join&) { welcome(*node); },
                 [&](Ready& ready) { on_ready(*node, std::move(ready)); },
                 [&](Observed& observed) {
                   if (attempt_) attempt_->observe(from, std::move(observed));
                 },
                 [&](Stalled& stalled) {
                   if (attempt_) attempt_->stalled(stalled);
                 },
                 [&](Leave& leave) {
                   node->leave = leave;
                   if (leave.whole_job) stop_request_ = leave;
                 },
                 [&](Query& query) {
                   if (attempt_) {
                     attempt_->query(from, query);
                   } else {
                     turn_.send({from}, Answer{query.id});
                   }
                 },
             },
             message);
}

void Coordinator::admit(Join join) {
  const bool first = empty() && !attempt_ && history_.empty();
  std::string objection = roster_.objection(first ? join.rules : rules_, join);
  if (!first && rules_.max_nodes == 1 && !host_node_.empty() && roster_.find(host_node_) != nullptr) {
    objection = "it belongs to another job, of one node. Use --standalone, or another port.";
  }
  if (!objection.empty()) {
    turn_.send({join.node}, Refused{std::move(objection)});
    return;
  }
  if (first) {
    rules_ = join.rules;
    gathering_.since = turn_.now;
    gathering_.next_notice = turn_.now + kFirstNoticeSeconds;
    if (job_.attempts == 0) {
      job_started_ = turn_.now;
      gathering_.expected = rules_.max_nodes;
      gathering_.last_call = rules_.last_call;
    }
  }
  if (const Node* rival = roster_.rival_of(join); rival != nullptr && !rival->leave) {
    const NodeId replaced = rival->join.node;
    if (attempt_) attempt_->lose(replaced, "it stopped answering, and another launcher took its node rank");
    turn_.send({replaced}, Refused{fmt::format("{} has taken over this node's rank", join.host)});
    roster_.remove(replaced);
  }
  welcome(roster_.add(std::move(join)));
}

void Coordinator::welcome(Node& node) {
  const NodeId& id = node.join.node;
  const bool member = attempt_ && attempt_->has(id);
  node.silent_since = node.closed_since = std::nullopt;
  node.ready = false;
  for (const report::Attempt& attempt : history_) turn_.send({id}, Ended{attempt});
  if (verdict_) {
    turn_.send({id}, *verdict_);
    return;
  }
  turn_.send({id}, Welcome{member, rules_, concluded(), id_, host_node_.empty()});
  if (member) {
    attempt_->remind(id);
  } else if (attempt_ && attempt_->full()) {
    turn_.send({id}, Notice{kSpareNotice});
  }
}

void Coordinator::on_ready(Node& node, Ready ready) {
  if (attempt_ && attempt_->has(node.join.node)) return;  // It crossed the node's Start.
  if (!attempt_ && ready.last_attempt && ready.last_attempt->attempt >= concluded()) {
    history_.push_back(std::move(*ready.last_attempt));
    turn_.send(roster_.ids(), Ended{history_.back()});
  }
  adopt(ready.past, turn_.now);
  if (!node.last_rank && !attempt_ && ready.past.attempts == job_.attempts) {
    node.last_rank = ready.last_node_rank;
  }
  if (!ready.unhealthy.empty() && node.unhealthy.empty() && !rules_.fixed_ranks) {
    notify(fmt::format("{} is set aside: its health check {}", node.join.host, ready.unhealthy));
  }
  node.ready = true;
  node.unhealthy = std::move(ready.unhealthy);
}

void Coordinator::fell_silent(const NodeId& id, double now) {
  Node* node = roster_.find(id);
  if (node == nullptr || node->silent_since) return;
  node->silent_since = now;
  if (attempt_ && attempt_->needs(id) && !attempt_->stopping() && !(restarts_left() && enough_nodes())) {
    notify(fmt::format("{} is not answering. The workers keep running; it has {} to return.", node->join.host,
                       duration_text(rules_.join_timeout)));
  }
}

void Coordinator::heard_again(const NodeId& id) {
  if (Node* node = roster_.find(id)) node->silent_since.reset();
}

void Coordinator::disconnected(const NodeId& id, double now) {
  if (Node* node = roster_.find(id)) node->closed_since = now;
}

std::vector<Delivery> Coordinator::advance(double now) {
  turn_.now = now;
  turn_.wake = kNever;
  if (!finished_ && turn_.reached(next_decision_)) {
    next_decision_ = now + kDecisionSecondsPerNode * static_cast<double>(roster_.size() - (empty() ? 0 : 1));
    decide();
  }
  return std::exchange(turn_.deliveries, {});
}

void Coordinator::decide() {
  drop_absent_nodes();
  if (attempt_) supervise();
  if (attempt_ && (attempt_->stopping() ? attempt_->all_stopped() : attempt_->all_succeeded())) conclude();
  if (!finished_) dismiss_leavers();
  if (!finished_ && !attempt_) gather();
}

void Coordinator::drop_absent_nodes() {
  std::vector<Node*> absent;
  for (auto& [id, node] : roster_) {
    if (!node.reachable()) absent.push_back(&node);
  }
  const bool dispensable = !absent.empty() && restarts_left() && enough_nodes();
  for (Node* node : absent) {
    const NodeId id = node->join.node;
    if (attempt_ && attempt_->has(id)) {
      if (!(dispensable && attempt_->needs(id)) && !must_give_up_on(*node)) continue;
      evict(*node, node->closed_since ? "its launcher died" : "it stopped answering");
    }
    if (node->closed_since) roster_.remove(id);
  }
}

bool Coordinator::must_give_up_on(const Node& node) {
  if (node.closed_since) return turn_.reached(*node.closed_since + kReconnectSeconds);
  // Once a worker has failed, the attempt is lost whether or not the node returns.
  return attempt_->stopping() || turn_.reached(*node.silent_since + rules_.join_timeout);
}

void Coordinator::evict(Node& node, const std::string& how) {
  attempt_->lose(node.join.node, how);
  node.last_rank.reset();
  turn_.send({node.join.node}, Welcome{/*member=*/false, rules_, concluded(), id_, host_node_.empty()});
}

void Coordinator::dismiss_leavers() {
  if (stop_request_) {
    if (!attempt_) finish({report::Outcome::kStopped, 128 + stop_request_->signal});
    return;
  }
  std::vector<const Node*> leavers;
  for (const auto& [id, node] : roster_) {
    if (node.leave && !holds_up(id)) leavers.push_back(&node);
  }
  bool host_left = false;
  for (const Node* node : leavers) {
    const NodeId id = node->join.node;
    const std::string reason =
        job_.attempts > 0 && roster_.size() > leavers.size() ? "this node has left the job" : "";
    turn_.send({id}, Verdict{report::Outcome::kStopped, 128 + node->leave->signal, reason});
    if (attempt_) attempt_->lose(id, "it left");
    host_left = host_left || id == host_node_;
    roster_.remove(id);
  }
  if (!host_left) return;

  Handover handover;
  const auto heir = std::ranges::find_if(roster_, [](const auto& entry) { return entry.second.usable(); });
  if (enough_nodes()) handover.successor = heir->first;
  turn_.send(roster_.ids(), handover);
  finished_ = true;
}

void Coordinator::finish(Verdict verdict) {
  verdict_ = std::move(verdict);
  finished_ = true;
  turn_.send(roster_.ids(), *verdict_);
}

}  // namespace dtrain::rendezvous
