#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "dtrain/common/unique_fd.hpp"
#include "dtrain/engine/collectives/watch.hpp"

namespace dtrain::engine {

/// Memory that the workers of one node share, with a barrier that notices a member's death.
///
/// It is a memfd that the others open through /proc: it has no name to leave behind, and does not count
/// against /dev/shm. Use and destroy it on the thread that made it.
class Segment {
 public:
  /// Each member has two slots of this size, which alternate so that one barrier separates their uses.
  static constexpr size_t kSlotBytes = size_t{2} << 20;

  /// The first member passes no address, and the others pass its address(). Null if that cannot be mapped.
  static std::unique_ptr<Segment> open(const std::string& address, std::vector<int> members, int index);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  std::string address() const;

  /// This member's slot, to fill before the next barrier.
  char* outbox() const { return slot(index_, passed_ + 1); }
  /// What a member wrote before the latest barrier. Valid until the next.
  char* inbox(int member) const { return slot(member, passed_); }

  /// Waits for all members, who must have opened the segment and give the same `purpose`. Throws GroupBroken.
  void barrier(uint64_t purpose, std::chrono::milliseconds timeout, const Watch& watch);

 private:
  struct Header;
  struct MemberState;

  Segment(UniqueFd file, char* base, std::vector<int> members, int index);
  static size_t size_for(size_t members);
  Header& header() const;
  MemberState& member_state(size_t member) const;
  char* slot(size_t member, uint32_t round) const;
  void await(uint32_t arrivals, std::chrono::milliseconds timeout, const Watch& watch) const;
  void check_latecomers(bool overdue, std::chrono::milliseconds timeout) const;

  UniqueFd file_;
  char* base_;
  std::vector<int> members_;
  int index_;
  uint32_t passed_ = 0;  ///< Barriers so far.
};

}  // namespace dtrain::engine
