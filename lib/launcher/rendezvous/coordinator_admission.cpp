// Which launchers may join, and what a coordinator takes on from those that bring a launch.
//
// A launcher that has never been welcomed knows no launch, so only its command line can tell a replacement
// from the start of a later, different launch.

#include <tuple>

#include <fmt/format.h>

#include "dtrain/launcher/rendezvous/coordinator.hpp"
#include "live_attempt.hpp"

namespace dtrain::rendezvous {
namespace {

constexpr double kFirstNoticeSeconds = 1;

std::string replaced_by(const std::string& host, const std::string& difference) {
  return fmt::format("it belongs to a later launch, whose command line on {} differs in {}", host,
                     difference);
}

}  // namespace

void Coordinator::admit(Join join) {
  const NodeId id = join.node;
  // Before all else: a launch that has ended is never taken on again.
  if (const Ending* ended = find_ending(setup_.endings, join.job.launch)) return out_.send({id}, *ended);
  // `dtrain store` may have seen every launcher of its job die. One that knows no launch then begins the
  // next.
  const auto may_live = [](const NodeRecord& node) { return !node.closed_since; };
  if (job_.attempts > 0 && join.job.launch.empty() && !roster_.any(may_live)) finished_ = true;
  // A stranger to a finished job is likely the next job's, and must not take this one's verdict.
  if (finished_) return out_.send({id}, Handover{});

  const bool first = roster_.size() == 0 && job_.attempts == 0;
  std::string objection = roster_.objection(first ? join.rules : rules_, join);
  if (!first && rules_.max_nodes == 1 && roster_.contains(setup_.host_node)) {
    objection = "it belongs to another job, of one node. Use --standalone, or another port.";
  }
  if (objection.empty() && job_.attempts > 0 && !join.obstacle.empty()) {
    return out_.send({id}, Verdict{report::Outcome::kFailed, kStartFailedExitCode, join.obstacle});
  }
  // First the launch, since a launcher that is left from an earlier one also has a duplicate rank.
  if (first || join.rules.job_id == rules_.job_id) {
    if (std::string other_launch = launch_objection(join); !other_launch.empty()) objection = other_launch;
  }
  if (!objection.empty()) return out_.send({id}, Refused{std::move(objection)});

  if (first) {
    rules_ = join.rules;
    job_started_ = out_.now;
    node_wait_ = {.since = out_.now, .next_notice = out_.now + kFirstNoticeSeconds};
  }
  if (id == setup_.host_node) job_.host_command = join.command;
  adopt(join.job);
  if (const NodeRecord* rival = roster_.rival_of(join); rival != nullptr && !rival->dismissal) {
    const NodeId replaced = rival->id();
    if (attempt_) attempt_->lose(*rival, "it stopped answering, and another launcher took its node rank");
    out_.send({replaced}, Refused{fmt::format("{} has taken over this node's rank", join.host)});
    roster_.remove(replaced);
  }
  NodeRecord& node = roster_.add(std::move(join));
  if (!has_started_ && node.join.last_attempt == job_.attempts - 1) node.last_rank = node.join.last_node_rank;
  inherit_strikes(job_, node, roster_, job_seconds());
  welcome(node);
}

std::string Coordinator::launch_objection(const Join& join) {
  const JobState& theirs = join.job;
  if (theirs.launch == job_.launch) return {};
  if (job_.attempts > 0) {
    if (theirs.attempts == 0) return newcomer_objection(join);
    return "it belongs to another launch of this job. To join that one, start this node again.";
  }
  if (theirs.launch.empty()) return {};

  // The node has outlived its coordinator. Either the launchers here are replacements, or it is stale.
  const NodeRecord* host = roster_.find(setup_.host_node);
  if (host != nullptr && host->join.job.launch != theirs.launch && host->join.command != join.command &&
      !theirs.host_command.words.empty() && (rules_.fixed_ranks || theirs.attempts == 0)) {
    const std::string difference = theirs.host_command.mismatch(host->join.command);
    if (!difference.empty()) return replaced_by(host->join.host, difference);
  }
  if (theirs.attempts == 0) return {};
  for (const auto& [id, node] : roster_) {
    const std::string difference = theirs.command.mismatch(node.join.command);
    if (!difference.empty()) return replaced_by(node.join.host, difference);
  }
  return {};
}

std::string Coordinator::newcomer_objection(const Join& join) const {
  // Words in which the first nodes differed are each node's own. In a static job they go with the rank.
  const auto own = commands_by_rank_.find(join.node_rank.value_or(-1));
  const std::string difference =
      (own != commands_by_rank_.end() ? own->second : job_.command).mismatch(join.command);
  if (difference.empty()) return {};
  return fmt::format(
      "its job is under way with another command line, and this node's differs in {}. Give this node the "
      "job's, with any value of its own in an environment variable, or end that job first with `dtrain stop "
      "--all-nodes` on one of its nodes.",
      difference);
}

void Coordinator::adopt(const JobState& state) {
  if (state.attempts == 0) return;
  attempts_elsewhere_ = std::max(attempts_elsewhere_, state.attempts);
  if (has_started_) return;
  const bool first = job_.attempts == 0;
  // The furthest copy counts, whoever brings it, and counts whole: a coordinator that was deposed unawares
  // may have charged a restart that the job never spent.
  if (first || std::tie(state.attempts, state.sequel) > std::tie(job_.attempts, job_.sequel)) {
    if (state.attempts > job_.attempts) {
      for (auto& [id, node] : roster_) node.last_rank.reset();
    }
    const CommandDigest host_command = std::move(job_.host_command);
    job_ = state;
    job_.host_command = host_command;
    job_.term = setup_.term;
    job_.address = setup_.address;
    job_.seconds = 0;
    job_started_ = out_.now - state.seconds;
  }
  if (!first) return;
  node_wait_.since = out_.now;
  for (auto& [id, node] : roster_) inherit_strikes(job_, node, roster_, job_seconds());
  if (setup_.recorded.launch == job_.launch) adopt(setup_.recorded);
}

void Coordinator::welcome(NodeRecord& node) {
  using Standing = Welcome::Standing;
  const bool member = attempt_ && attempt_->has(node.id());
  node.silent_since = node.closed_since = std::nullopt;
  node.activity = node.join.busy && !member ? NodeRecord::Activity::kBusy : NodeRecord::Activity::kPreparing;
  for (const report::Attempt& attempt : history_) out_.send({node.id()}, Ended{attempt});
  if (finished_) {
    const Ending* ended = find_ending(setup_.endings, job_.launch);
    return out_.send({node.id()}, ended != nullptr ? Down(*ended) : Handover{});
  }
  if (member) {
    send_welcome(node, Standing::kMember);
    return attempt_->remind(node.id());
  }
  // Its workers may stop in their own time only if they are the last that any coordinator has started.
  const bool superseded = has_started_ || node.join.last_attempt != job_.attempts - 1;
  const Standing waiting = setup_.term > 0 ? Standing::kWaiting : Standing::kUncertain;
  send_welcome(node, superseded ? Standing::kSuperseded : waiting);
  if (job_.attempts > 0 && node.suspect()) {
    notify(fmt::format("{} is set aside: {}", node.join.host, node.suspicion));
  }
  if (attempt_ && attempt_->full()) out_.send({node.id()}, Notice{kSpareNotice});
}

void Coordinator::send_welcome(const NodeRecord& node, Welcome::Standing standing) {
  Update update = published_;
  update.job = job_;
  update.job.seconds = job_seconds();
  out_.send({node.id()}, Welcome{standing, rules_, std::move(update), concluded(), setup_.id,
                                 setup_.host_node.empty(), node.join.address});
}

void Coordinator::fix_command(const std::vector<const NodeRecord*>& founders) {
  const NodeRecord& first = *founders.front();
  job_.command = first.join.command;
  std::string example;
  int differing = 0;
  for (const auto& [id, node] : roster_) {
    const std::string difference = first.join.command.mismatch(node.join.command);
    if (difference.empty()) continue;
    job_.command.widen(node.join.command);
    if (differing++ > 0) continue;
    const auto place = std::ranges::find(founders, &node);
    example =
        fmt::format("{} ({}) differs from node 0 ({}) in {}",
                    place == founders.end() ? "a spare" : fmt::format("node {}", place - founders.begin()),
                    node.join.host, first.join.host, difference);
  }
  if (differing == 0) return;
  notify(fmt::format("the nodes' command lines are not all the same: {}{}", example,
                     differing > 1 ? fmt::format(", and {} more differ", differing - 1) : ""));
}

}  // namespace dtrain::rendezvous
