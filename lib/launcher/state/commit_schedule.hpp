#pragma once

#include <cstdint>

namespace dtrain::state {

/// What a round of committing took: the most of any rank.
struct Timing {
  int64_t step = 0;
  double pause_seconds = 0;        ///< For which training stood still.
  double background_seconds = 0;   ///< From then until the launchers were ready for the next.
  double step_seconds = 0;         ///< The mean since the round before; 0 if unknown.
  double restarts_per_second = 0;  ///< In this launch so far.
};

/// Chooses the steps at which to commit. Ranks learn of each in advance, so they need no collective to agree,
/// and a rank that learns too late only spoils that round. Equal inputs give equal steps on every node.
class CommitSchedule {
 public:
  enum class Round { kKept, kMissed, kRefused };

  int64_t next_step(Round round, const Timing& timing);

 private:
  double lead_seconds_ = 0;  ///< Grows while rounds are missed.
};

}  // namespace dtrain::state
