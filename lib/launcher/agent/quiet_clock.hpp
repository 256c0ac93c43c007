#pragma once

#include <algorithm>
#include <optional>

namespace dtrain::agent {

/// Pure. Times the pauses in which none of a node's workers steps, communicates or prints, from when they
/// first make progress.
class QuietClock {
 public:
  bool has_begun() const { return last_.has_value(); }

  void note_progress(double now) {
    longest_pause_ = std::max(longest_pause_, now - last_.value_or(now));
    last_ = now;
  }

  /// Output alone is no progress: a job prints as it starts.
  void note_output(double now) {
    if (has_begun()) note_progress(now);
  }

  double quiet_seconds(double now) const { return now - last_.value_or(now); }
  /// Of those that have ended.
  double longest_pause() const { return longest_pause_; }

 private:
  std::optional<double> last_;
  double longest_pause_ = 0;
};

}  // namespace dtrain::agent
