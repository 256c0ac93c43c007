#include "commit_schedule.hpp"

#include <algorithm>
#include <cmath>

namespace dtrain::state {
namespace {

/// Of training's time.
constexpr double kPauseShare = 0.01;
/// Of one core's, and of the network's.
constexpr double kBackgroundShare = 0.25;
constexpr double kShortestLeadSeconds = 0.005;
constexpr double kLongestLeadSeconds = 5;
/// Memory that was short, or a tensor that was not finite, is seldom otherwise a moment later.
constexpr double kAfterRefusalSeconds = 5;
constexpr double kMostSteps = 1e9;

/// Where restarts are frequent, Young's interval loses less: it balances the pauses against the work redone.
double interval_for_pause(const Timing& timing) {
  const double cheap = timing.pause_seconds / kPauseShare;
  if (timing.restarts_per_second <= 0) return cheap;
  return std::min(cheap, std::sqrt(2 * timing.pause_seconds / timing.restarts_per_second));
}

}  // namespace

int64_t CommitSchedule::next_step(Round round, const Timing& timing) {
  lead_seconds_ = std::clamp(lead_seconds_ * (round == Round::kMissed ? 2 : 0.75), kShortestLeadSeconds,
                             kLongestLeadSeconds);
  const double seconds = std::max({interval_for_pause(timing), timing.background_seconds / kBackgroundShare,
                                   lead_seconds_, round == Round::kRefused ? kAfterRefusalSeconds : 0});
  const double steps = timing.step_seconds > 0 ? std::ceil(seconds / timing.step_seconds) : 1;
  return timing.step + static_cast<int64_t>(std::min(steps, kMostSteps));
}

}  // namespace dtrain::state
