#include "live_attempt.hpp"

#include <map>

#include "dtrain/launcher/report/diagnosis/wording.hpp"

namespace dtrain::rendezvous {
namespace {

/// After a failure with a likely cause, how long another rank has to fail in the same way.
constexpr double kSettleSeconds = 0.4;
/// The most time from the first failure to stopping the survivors.
constexpr double kInquestSeconds = 2;
constexpr double kSurveySeconds = 1.5;
/// A scheduler may signal the workers, which then exit as they like, this long before their launcher.
constexpr double kSignalLagSeconds = 0.5;
/// An attempt that lasts this long, or gets this far into its collectives, has got past its start-up.
constexpr double kProgressSeconds = 60;
constexpr int64_t kProgressCollectives = 10;
/// A stall is told of after so many times the job's longest pause, and later than a wait for a rank would be.
constexpr double kPausesToStall = 5;
constexpr double kStallPatience = 1.5;
constexpr double kStallCheckSecondsPer100Nodes = 0.01;

bool has_progressed(const report::RankEvidence& rank) {
  const auto far = [](const channel::Collective& last) { return last.sequence >= kProgressCollectives; };
  return rank.progress || (rank.sample && std::ranges::any_of(rank.sample->collectives, far));
}

/// Whether the cause says that ranks waited or lost each other, and not why. Ranks also come to wait in
/// different collectives when the network fails as one of them is about to complete.
bool is_unexplained(const std::optional<report::Cause>& cause) {
  using enum report::Kind;
  return cause && (cause->kind == kHang || cause->kind == kUnknown || cause->kind == kCollectiveMismatch);
}

template <typename Predicate>
size_t count_ranks(const report::Evidence& evidence, Predicate predicate) {
  size_t count = 0;
  for (const auto& node : evidence.nodes) count += std::ranges::count_if(node.ranks, predicate);
  return count;
}

}  // namespace

LiveAttempt::LiveAttempt(CoordinatorOutbox& out, Rules rules, const JobState& job,
                         const std::vector<const NodeRecord*>& nodes, NodeId host_node)
    : out_(out),
      rules_(std::move(rules)),
      host_node_(std::move(host_node)),
      record_{.attempt = job.attempts - 1, .start_seconds = job.seconds},
      started_(out.now) {
  std::map<std::string, int> role_sizes;
  Assignment coordinator_assignment;
  for (const NodeRecord* node : nodes) {
    const Assignment assignment{node->join.host, static_cast<int>(members_.size()), record_.world_size,
                                node->join.workers};
    if (node->join.node == host_node_) coordinator_assignment = assignment;
    index_[node->join.node] = members_.size();
    const Start start{.launch = job.launch,
                      .attempt = record_.attempt,
                      .restarts = job.restarts,
                      .nodes = job.nodes,
                      .seconds = job.seconds,
                      .assignment = assignment,
                      .first_role_rank = role_sizes[node->join.role]};
    members_.push_back({.node = node->id(), .start = start});
    if (!node->was_member() || node->on_trial) newcomers_.insert(node->id());
    evidence_.nodes.push_back(assignment.blank_evidence());
    record_.world_size += node->join.workers;
    role_sizes[node->join.role] += node->join.workers;
  }
  std::vector<StragglerDetector::Member> watched;
  for (Member& member : members_) {
    watched.push_back({member.node, member.start.assignment});
    member.start.world_size = record_.world_size;
    member.start.role_size = role_sizes[nodes[member.start.assignment.node_rank]->join.role];
    member.start.coordinator_assignment = coordinator_assignment;
    out_.send({member.node}, member.start);
  }
  straggler_detector_.emplace(out_, record_.attempt, std::move(watched));
}

bool LiveAttempt::needs(const NodeId& node) const {
  return has(node) && !members_[index_.at(node)].succeeded;
}

bool LiveAttempt::ended_well() const {
  return !stopping() ||
         std::cmp_equal(count_ranks(evidence_, &report::RankEvidence::succeeded), record_.world_size);
}

bool LiveAttempt::over() {
  if (!stopping()) return all_succeeded();
  if (!std::ranges::all_of(index_, [&](const auto& entry) { return members_[entry.second].stopped; })) {
    return false;
  }
  if (!link_test_) {
    const bool worth_testing = stopped_at_ != kNever && index_.size() > 1 && is_unexplained(stop_->cause) &&
                               is_unexplained(report::diagnose(evidence_).root_cause);
    if (!worth_testing) return true;
    begin_link_test();
  }
  if (!link_test_->advance()) return false;
  links_ = link_test_->findings();
  for (const auto& [node, how] : links_.cut_off) {
    if (has(node)) evidence_.nodes[index_.at(node)].lost = how;
  }
  return true;
}

void LiveAttempt::begin_link_test() {
  std::vector<LinkTest::Subject> subjects;
  for (const Member& member : members_) {
    if (has(member.node)) subjects.push_back({member.node, member.start.assignment.host});
  }
  // The job is less disturbed by doing without another node than the coordinator's.
  std::ranges::stable_partition(subjects, [this](const auto& each) { return each.node == host_node_; });
  link_test_.emplace(out_, subjects);
}

std::vector<NodeId> LiveAttempt::present() const {
  std::vector<NodeId> nodes;
  for (const Member& member : members_) {
    if (has(member.node)) nodes.push_back(member.node);
  }
  return nodes;
}

void LiveAttempt::observe(const NodeId& node, Observed observed) {
  if (!has(node) || observed.attempt != record_.attempt) return;
  const size_t at = index_.at(node);
  if (!std::ranges::equal(observed.evidence.ranks, evidence_.nodes[at].ranks, {}, &report::RankEvidence::rank,
                          &report::RankEvidence::rank)) {
    return;
  }
  if (observed.phase == WorkerPhase::kSucceeded && !std::exchange(members_[at].succeeded, true)) ++succeeded_;
  if (observed.phase == WorkerPhase::kStopped) members_[at].stopped = true;
  observed.evidence.after_failure = evidence_.nodes[at].after_failure;

  const auto open = std::ranges::find(surveys_, observed.survey, [](auto& each) { return each.survey.id; });
  if (open != surveys_.end()) {
    open->awaited.erase(at);
    (open->survey.keep ? evidence_ : open->evidence).nodes[at] = std::move(observed.evidence);
  } else if (observed.survey == 0) {
    evidence_.nodes[at] = std::move(observed.evidence);
  }
}

void LiveAttempt::stalled(const Stalled& stalled) {
  if (stalled.attempt != record_.attempt || stopping()) return;
  if (out_.now - stalled.seconds <= warning_.given) warning_.confirmed = out_.now;
  longest_wait_ = std::max(longest_wait_, stalled.seconds);
  if (rules_.hang_timeout > 0 && stalled.seconds >= rules_.hang_timeout) {
    if (surveyed_for_.insert(Purpose::kHangTimeout).second) open_survey(Purpose::kHangTimeout, true);
  } else if (rules_.hang_warning > 0 && stalled.seconds >= rules_.hang_warning) {
    if (surveyed_for_.insert(Purpose::kHangWarning).second) open_survey(Purpose::kHangWarning, true);
  }
}

void LiveAttempt::note_quiet(const NodeId& node, const Quiet& quiet) {
  if (!has(node) || quiet.attempt != record_.attempt || stopping()) return;
  members_[index_.at(node)].quiet = quiet;
  if (quiet.seconds == 0) surveyed_for_.erase(Purpose::kStallWarning);
  // A check looks at every member, and in a stall each of them keeps calling for one.
  if (quiet.seconds > 0 && out_.now < next_stall_check_) return;
  const size_t hundreds = members_.size() / 100;
  next_stall_check_ = out_.now + kStallCheckSecondsPer100Nodes * static_cast<double>(hundreds);
  double longest_pause = 0;
  stall_seconds_ = quiet.seconds;
  for (const Member& member : members_) {
    if (!member.succeeded) stall_seconds_ = std::min(stall_seconds_, member.quiet.seconds);
    if (stall_seconds_ == 0) return;
    longest_pause = std::max(longest_pause, member.quiet.longest_pause);
  }
  if (surveyed_for_.contains(Purpose::kStallWarning)) warning_.confirmed = out_.now;
  const bool told_of_wait = warning_.confirmed >= out_.now - stall_seconds_ && warning_.given > 0;
  if (rules_.stall_timeout > 0 && stall_seconds_ >= rules_.stall_timeout) {
    if (surveyed_for_.insert(Purpose::kStallTimeout).second) open_survey(Purpose::kStallTimeout, true);
  } else if (rules_.hang_warning > 0 && !told_of_wait &&
             stall_seconds_ >=
                 std::max(kStallPatience * rules_.hang_warning, kPausesToStall * longest_pause)) {
    if (surveyed_for_.insert(Purpose::kStallWarning).second) open_survey(Purpose::kStallWarning, true);
  }
}

void LiveAttempt::query(const NodeId& asker, const Query& query) {
  if (query.profile_seconds > 0) return straggler_detector_->profile(asker, query);
  OpenSurvey& open = open_survey(Purpose::kQuery, query.stacks);
  open.asker = asker;
  open.query = query.id;
}

void LiveAttempt::remind(const NodeId& node) {
  out_.send({node}, members_[index_.at(node)].start);
  straggler_detector_->remind(index_.at(node));
  if (stop_) out_.send({node}, *stop_);
}

void LiveAttempt::note_leave(const NodeId& node, const Leave& leave) {
  if (!has(node)) return;
  report::NodeEvidence& seen = evidence_.nodes[index_.at(node)];
  seen.stop_signal = leave.signal_for_report();
  // What a person does after the Stop cannot have caused it.
  seen.after_failure = out_.now >= stopped_at_ + (leave.preempted ? kSignalLagSeconds : 0);
}

void LiveAttempt::lose(const NodeRecord& node, const std::string& how) {
  if (!has(node.id())) return;
  const size_t at = index_.at(node.id());
  if (needs(node.id()) && !(stopping() && members_[at].stopped)) {
    // The first cause stands. Silence is noticed late, so it may yet explain a wait, but no rank's own fault.
    const double noticed = node.closed_since.value_or(node.silent_since.value_or(out_.now));
    const bool after_stop = noticed > stopped_at_ && (node.closed_since || !is_unexplained(stop_->cause));
    evidence_.nodes[at].lost = how;
    if (evidence_.nodes[at].stop_signal == 0) {
      evidence_.nodes[at].after_failure = after_stop || noticed > explained_at_ + kSameMomentSeconds;
    }
  }
  for (OpenSurvey& open : surveys_) open.awaited.erase(at);
  index_.erase(node.id());
}

LiveAttempt::OpenSurvey& LiveAttempt::open_survey(Purpose purpose, bool sample) {
  const bool keep =
      purpose == Purpose::kFailure || purpose == Purpose::kHangTimeout || purpose == Purpose::kStallTimeout;
  OpenSurvey& open = surveys_.emplace_back(OpenSurvey{.survey = {++last_survey_, sample, keep},
                                                      .purpose = purpose,
                                                      .deadline = out_.now + kSurveySeconds,
                                                      .evidence = keep ? report::Evidence{} : evidence_});
  for (const auto& [node, at] : index_) open.awaited.insert(at);
  out_.send(present(), open.survey);
  out_.reached(open.deadline);
  return open;
}

void LiveAttempt::close_survey(OpenSurvey& open) {
  const auto note_wait = [this](report::Evidence& evidence, bool stalled) {
    evidence.waited_seconds = stalled ? stall_seconds_ : longest_wait_;
    evidence.stalled = stalled;
  };
  switch (open.purpose) {
    case Purpose::kFailure:
      break;
    case Purpose::kHangWarning:
    case Purpose::kStallWarning: {
      if (stopping()) break;
      note_wait(open.evidence, open.purpose == Purpose::kStallWarning);
      if (open.evidence.waited_seconds == 0) break;
      warning_ = {report::diagnose(open.evidence).root_cause, out_.now, out_.now};
      out_.send(present(), LongWait{open.evidence.waited_seconds, open.evidence.stalled, warning_.cause});
      break;
    }
    case Purpose::kHangTimeout:
    case Purpose::kStallTimeout:
      if (!stopping()) note_wait(evidence_, open.purpose == Purpose::kStallTimeout);
      surveyed_for_.erase(Purpose::kStallTimeout);  // In case the job went on meanwhile.
      break;
    case Purpose::kQuery:
      for (const size_t at : open.awaited) open.evidence.nodes[at].lost = "it did not answer";
      out_.send({open.asker}, Answer{open.query, std::move(open.evidence.nodes)});
      break;
  }
}

std::optional<report::Diagnosis> LiveAttempt::examine() {
  straggler_detector_->advance();
  std::erase_if(surveys_, [this](OpenSurvey& open) {
    const bool due = open.awaited.empty() || out_.reached(open.deadline);
    if (due) close_survey(open);
    return due;
  });
  if (stopping()) return std::nullopt;

  const auto is_broken = [](const report::NodeEvidence& node) {
    return !node.lost.empty() || std::ranges::any_of(node.hardware_faults, &report::HardwareFault::fatal);
  };
  const bool certain = evidence_.waited_seconds > 0 || std::ranges::any_of(evidence_.nodes, is_broken) ||
                       std::ranges::any_of(members_, &Member::stopped);
  const size_t failures = count_ranks(evidence_, &report::RankEvidence::failed);
  if (failures == 0) {  // A rank that raised may have gone on to exit with 0.
    failures_ = 0;
    explained_at_ = kNever;
  }
  if (!certain && failures == 0) return std::nullopt;
  report::Diagnosis diagnosis = report::diagnose(evidence_);
  if (!certain && !heard_enough(diagnosis.confidence, failures)) return std::nullopt;
  return diagnosis;
}

bool LiveAttempt::heard_enough(report::Confidence confidence, size_t failures) {
  if (failures_ == 0) first_failure_ = out_.now;
  if (std::exchange(failures_, failures) != failures) last_failure_ = out_.now;
  if (confidence != report::Confidence::kOpen) explained_at_ = std::min(explained_at_, out_.now);
  if (out_.reached(first_failure_ + kInquestSeconds)) return true;
  switch (confidence) {
    case report::Confidence::kCertain:
      return true;
    case report::Confidence::kLikely:
      return count_ranks(evidence_, [](const auto& rank) { return !rank.exit && !rank.failed(); }) == 0 ||
             out_.reached(last_failure_ + kSettleSeconds);
    case report::Confidence::kOpen:
      if (surveyed_for_.insert(Purpose::kFailure).second) open_survey(Purpose::kFailure, true);
      break;
  }
  return false;
}

void LiveAttempt::stop(Stop stop) {
  // A waiting rank says so twelve times in the time to a warning.
  const bool still_waiting =
      out_.now - warning_.confirmed <= std::max(rules_.hang_warning / 4, kSurveySeconds);
  if (still_waiting && !failing() && evidence_.waited_seconds == 0) record_.waiting = warning_.cause;
  if (stop.cause && stop.note.empty() && stop.cause->kind != report::Kind::kPreempted) {
    stopped_at_ = out_.now;
  }
  stop_ = std::move(stop);
  out_.send(present(), *stop_);
}

bool LiveAttempt::progressed() const {
  return progressed_ || out_.now - started_ >= kProgressSeconds || count_ranks(evidence_, has_progressed) > 0;
}

std::set<NodeId> LiveAttempt::nodes_holding(const std::vector<int>& ranks) const {
  std::set<NodeId> nodes;
  for (const int rank : ranks) {
    const auto after = std::ranges::upper_bound(
        members_, rank, {}, [](const Member& each) { return each.start.assignment.first_rank; });
    if (after != members_.begin()) nodes.insert(std::prev(after)->node);
  }
  return nodes;
}

report::Attempt LiveAttempt::conclude() {
  for (OpenSurvey& open : surveys_) {
    if (open.purpose == Purpose::kQuery) close_survey(open);
  }
  straggler_detector_->end();
  progressed_ = progressed();
  record_.end_seconds = record_.start_seconds + (out_.now - started_);
  report::conclude(record_, std::move(evidence_));
  if (auto& cause = record_.diagnosis.root_cause; cause && !links_.remark.empty()) {
    cause->evidence.insert(cause->evidence.begin(), links_.remark);
  }
  return std::move(record_);
}

}  // namespace dtrain::rendezvous
