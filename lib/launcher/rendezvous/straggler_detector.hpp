#pragma once

#include <list>
#include <map>
#include <set>

#include "dtrain/launcher/rendezvous/coordinator_outbox.hpp"

namespace dtrain::rendezvous {

/// The coordinator's view of an attempt's speed. It names stragglers, and gathers profiles.
///
/// A rank that seems to lag is profiled beside a few peers. That finds its line, and for those seconds
/// measures its lag more closely. It is named only if the lag is then certain.
class StragglerDetector {
 public:
  struct Member {
    NodeId node;
    Assignment assignment;
  };

  /// `members` are in the order of their ranks. `out` must outlive this object.
  StragglerDetector(CoordinatorOutbox& out, int attempt, std::vector<Member> members);

  /// `member` is the sender's place among them.
  void receive(size_t member, Timings timings);
  void receive(size_t member, Profiled profiled);
  /// Answers with a profile of each rank.
  void profile(const NodeId& asker, const Query& query);
  /// Repeats what a member may have missed while it was cut off.
  void remind(size_t member);

  void advance();
  /// Answers the queries that are open.
  void end();

 private:
  static constexpr double kFirstPatienceSeconds = 2;

  struct ProfileRound {
    int id = 0;
    double deadline = 0;
    std::set<int> awaited;
    std::vector<report::RankProfile> profiles;
    NodeId asker;  ///< Empty if it is for suspects.
    int query = 0;
  };

  size_t member_with(int rank) const;
  ProfileRound& gather(const std::set<size_t>& members, double seconds);
  void close(ProfileRound& round);
  void check();
  void profile_suspects(const std::vector<report::Lag>& suspects, const std::vector<report::Lag>& lags);
  void name_stragglers(std::vector<report::RankProfile> profiles);
  Stragglers stragglers() const;
  void publish();

  CoordinatorOutbox& out_;
  int attempt_;
  std::vector<Member> members_;
  int world_size_;
  report::SlowRanks slow_ranks_;
  std::map<int, report::Straggler> named_;
  std::list<ProfileRound> rounds_;
  int last_id_ = 0;
  double next_check_ = 0;
  double next_suspicion_ = 0;
  double patience_ = kFirstPatienceSeconds;  ///< After a suspicion that came to nothing.
};

}  // namespace dtrain::rendezvous
