#pragma once

#include <optional>
#include <utility>

#include "state.hpp"

namespace dtrain::engine {

/// What any rank can raise in a step, so that all act on it after the same one.
struct Flags {
  bool stop = false;
  bool still_saving = false;
  bool save = false;
  bool not_due = true;  ///< Its state client is not ready for a commit.
};

/// When to save. due() depends only on what all ranks know, so all decide alike.
class CheckpointPolicy {
 public:
  /// Without `every_steps`, pauses may be hours apart, and this bounds what a failure costs.
  static constexpr double kLongestGapSeconds = 600;

  /// `saved` is the progress of the state that is on disk, if that is the one that training starts from.
  CheckpointPolicy(std::optional<int64_t> every_steps, std::optional<int64_t> saved, double now)
      : every_steps_(every_steps), saved_(saved), saved_at_(now) {}

  /// Whether this rank should raise Flags::save.
  bool overdue(double now) const { return !every_steps_ && now - saved_at_ > kLongestGapSeconds; }

  void observe(const Flags& flags) {
    still_saving_ = flags.still_saving;
    requested_ = requested_ || flags.save;
  }

  bool due(const State& state) const {
    const bool after_pause = state.concluded == state.step;
    if (requested_) return true;
    if (every_steps_) return state.step % *every_steps_ == 0 && !after_pause;
    return after_pause && !still_saving_;  // Short epochs are not held up for the disk.
  }

  /// Returns false if that state has been saved already.
  bool begin_save(const State& state, double now) {
    requested_ = false;
    saved_at_ = now;
    return std::exchange(saved_, state.progress()) != state.progress();
  }

 private:
  std::optional<int64_t> every_steps_;
  std::optional<int64_t> saved_;
  double saved_at_;
  bool still_saving_ = false;
  bool requested_ = false;
};

}  // namespace dtrain::engine
