#include "straggler_detector.hpp"

#include <cmath>
#include <functional>
#include <ranges>

namespace dtrain::rendezvous {
namespace {

constexpr size_t kMostStragglers = 64;
/// Of each kind, suspects and peers, whose nodes are profiled.
constexpr size_t kMostProfiledNodes = 4;
constexpr double kShortestProfileSeconds = 5;
constexpr double kLongestProfileSeconds = 60;
constexpr double kProfiledSteps = 5;
constexpr double kLateProfileSeconds = 3;
constexpr double kMostPatienceSeconds = 600;
/// In one answer. Each rank gets its part of that, within these bounds.
constexpr size_t kStacksInAll = 64'000;
constexpr size_t kLeastStacks = 4;
constexpr size_t kMostStacks = 1000;
/// A change of a straggler's slowdown that is worth telling all nodes.
constexpr double kNotableChange = 0.05;

}  // namespace

StragglerDetector::StragglerDetector(CoordinatorOutbox& out, int attempt, std::vector<Member> members)
    : out_(out),
      attempt_(attempt),
      members_(std::move(members)),
      world_size_(members_.back().assignment.first_rank + members_.back().assignment.workers),
      slow_ranks_(world_size_) {}

size_t StragglerDetector::member_with(int rank) const {
  const auto first_rank = [](const Member& member) { return member.assignment.first_rank; };
  return std::ranges::upper_bound(members_, rank, {}, first_rank) - members_.begin() - 1;
}

void StragglerDetector::receive(size_t member, Timings timings) {
  if (timings.attempt != attempt_) return;
  const size_t machine = std::hash<std::string>()(timings.machine);
  for (report::RankTiming& timing : timings.ranks) {
    if (members_[member].assignment.holds(timing.rank)) slow_ranks_.add(std::move(timing), machine);
  }
  if (out_.now < next_check_) return;
  next_check_ = out_.now + timing_interval(world_size_);
  check();
}

void StragglerDetector::receive(size_t member, Profiled profiled) {
  const Assignment& assignment = members_[member].assignment;
  const auto round = std::ranges::find(rounds_, profiled.profile.id, &ProfileRound::id);
  if (profiled.attempt != attempt_ || round == rounds_.end() || !assignment.holds(profiled.rank)) return;
  if (round->awaited.erase(profiled.rank) == 1 && report::is_sound(profiled.profile)) {
    round->profiles.push_back({profiled.rank, assignment.host, std::move(profiled.profile)});
  }
}

void StragglerDetector::profile(const NodeId& asker, const Query& query) {
  const auto all = std::views::iota(size_t{0}, members_.size()) | std::ranges::to<std::set>();
  ProfileRound& round = gather(all, query.profile_seconds);
  round.asker = asker;
  round.query = query.id;
}

StragglerDetector::ProfileRound& StragglerDetector::gather(const std::set<size_t>& members, double seconds) {
  ProfileRound& round = rounds_.emplace_back(
      ProfileRound{.id = ++last_id_, .deadline = out_.now + seconds + kLateProfileSeconds});
  std::vector<NodeId> nodes;
  for (const size_t member : members) {
    const Assignment& assignment = members_[member].assignment;
    round.awaited.insert_range(
        std::views::iota(assignment.first_rank, assignment.first_rank + assignment.workers));
    nodes.push_back(members_[member].node);
  }
  const size_t stacks = std::clamp(kStacksInAll / round.awaited.size(), kLeastStacks, kMostStacks);
  out_.send(std::move(nodes), channel::ProfileRequest{round.id, seconds, stacks});
  return round;
}

void StragglerDetector::advance() {
  std::erase_if(rounds_, [this](ProfileRound& round) {
    const bool is_due = round.awaited.empty() || out_.reached(round.deadline);
    if (is_due) close(round);
    return is_due;
  });
}

void StragglerDetector::end() {
  for (ProfileRound& round : std::exchange(rounds_, {})) {
    if (!round.asker.empty()) close(round);
  }
}

void StragglerDetector::close(ProfileRound& round) {
  std::ranges::sort(round.profiles, {}, &report::RankProfile::rank);
  if (round.asker.empty()) return name_stragglers(std::move(round.profiles));
  out_.send({round.asker}, Answer{.id = round.query, .profiles = std::move(round.profiles)});
}

void StragglerDetector::check() {
  const std::vector<report::Lag> lags = slow_ranks_.lags();
  std::vector<report::Lag> suspects;
  std::map<int, report::Straggler> still;
  bool has_changed = false;
  for (const report::Lag& lag : lags) {
    auto named = named_.extract(lag.rank);
    if (!named) {
      suspects.push_back(lag);
      continue;
    }
    if (std::abs(lag.slowdown() / named.mapped().slowdown - 1) > kNotableChange) {
      named.mapped().slowdown = lag.slowdown();
      has_changed = true;
    }
    still.insert(std::move(named));
  }
  if (!std::exchange(named_, std::move(still)).empty() || has_changed) publish();

  const auto is_plain = [](const report::Lag& lag) {
    return lag.is_certain && lag.share >= report::kNotableLag;
  };
  const bool is_profiling = std::ranges::contains(rounds_, NodeId(), &ProfileRound::asker);
  if (suspects.empty() || is_profiling || named_.size() == kMostStragglers) return;
  if (out_.now >= next_suspicion_ || std::ranges::any_of(suspects, is_plain)) {
    profile_suspects(suspects, lags);
  }
}

void StragglerDetector::profile_suspects(const std::vector<report::Lag>& suspects,
                                         const std::vector<report::Lag>& lags) {
  std::set<size_t> members;
  for (const report::Lag& lag : suspects) {
    if (members.size() < kMostProfiledNodes) members.insert(member_with(lag.rank));
  }
  const auto lagging = lags | std::views::transform(&report::Lag::rank) | std::ranges::to<std::set>();
  const size_t most = members.size() + kMostProfiledNodes;
  for (int rank = world_size_ - 1; rank >= 0 && members.size() < most; --rank) {
    if (!lagging.contains(rank)) members.insert(member_with(rank));
  }
  gather(members, std::clamp(kProfiledSteps * suspects.front().step_seconds, kShortestProfileSeconds,
                             kLongestProfileSeconds));
}

void StragglerDetector::name_stragglers(std::vector<report::RankProfile> profiles) {
  const std::vector<report::Lag> lags = slow_ranks_.lags();
  const auto slow = std::ranges::partition(profiles, [&](const report::RankProfile& each) {
    return !std::ranges::contains(lags, each.rank, &report::Lag::rank);
  });
  const report::WorkShares peers = report::mean_work_shares({profiles.begin(), slow.begin()});
  const size_t before = named_.size();
  for (const report::Lag& lag : lags) {
    if (!lag.is_certain || named_.size() == kMostStragglers) continue;
    const auto own = std::ranges::find(slow, lag.rank, &report::RankProfile::rank);
    const report::ExtraWork extra = own != slow.end() && !peers.empty()
                                        ? report::find_extra_work(own->profile, peers)
                                        : report::ExtraWork();
    // Another rank's chores, such as rank 0's progress bar, hide a part of the extra work.
    if (std::max(lag.share, extra.is_distinct ? extra.share : 0) < report::kNotableLag) continue;
    named_.try_emplace(lag.rank, report::Straggler{.rank = lag.rank,
                                                   .host = members_[member_with(lag.rank)].assignment.host,
                                                   .slowdown = lag.slowdown(),
                                                   .where = extra.place,
                                                   .throttled_by = lag.throttled_by});
  }
  next_suspicion_ = out_.now + patience_;
  patience_ = named_.size() > before ? kFirstPatienceSeconds : std::min(2 * patience_, kMostPatienceSeconds);
  if (named_.size() > before) publish();
}

Stragglers StragglerDetector::stragglers() const {
  return {attempt_, named_ | std::views::values | std::ranges::to<std::vector>()};
}

void StragglerDetector::publish() {
  out_.send(members_ | std::views::transform(&Member::node) | std::ranges::to<std::vector>(), stragglers());
}

void StragglerDetector::remind(size_t member) {
  if (last_id_ > 0) out_.send({members_[member].node}, stragglers());
}

}  // namespace dtrain::rendezvous
