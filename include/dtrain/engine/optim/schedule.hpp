#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dtrain/engine/config/registry.hpp"
#include "dtrain/engine/core/rounding.hpp"

namespace dtrain::engine {

/// What one parameter group uses for one step.
struct Rate {
  double lr = 0;
  std::optional<double> momentum;  ///< Replaces SGD's momentum or Adam's first beta.
};

/// How far a stage has come, with all that a schedule remembers.
struct SchedulePosition {
  int64_t updates = 0;  ///< A step that fp16 skips is no update.
  int64_t epochs = 0;
  std::optional<double> best;
  int64_t bad_epochs = 0;
  int64_t cooldown = 0;
  std::vector<double> lowered_rates;
};

/// What the plan tells a scheduler, which therefore cannot disagree with it.
struct ScheduleSpan {
  int64_t steps = 1;
  int64_t steps_per_epoch = 1;
  bool given_in_steps = false;     ///< The job says `steps`, not `epochs`.
  std::vector<double> base_rates;  ///< For each parameter group.

  int64_t epochs() const { return divide_up(steps, steps_per_epoch); }
};

/// A scheduler is a function of the position, so there is no object to step too often or too seldom.
class Scheduler {
 public:
  virtual ~Scheduler() = default;

  virtual Rate rate(size_t group, const SchedulePosition& position) const = 0;

  /// The evaluation metric that observe() needs after each evaluation, or "".
  virtual std::string metric() const { return ""; }
  virtual void observe(double /*metric*/, SchedulePosition& /*position*/) const {}

  virtual bool ignores_base_rates() const { return false; }
};

Registry<Scheduler, const ScheduleSpan&>& schedulers();

/// The `scheduler` section: a scheduler, a linear warm-up that scales it, both or neither.
class Schedule {
 public:
  Schedule(const Options& options, const ScheduleSpan& span);

  std::vector<Rate> rates(const SchedulePosition& position) const;
  const Scheduler& scheduler() const { return *scheduler_; }
  std::string describe() const;

 private:
  std::shared_ptr<Scheduler> scheduler_;
  std::string type_;
  size_t groups_;
  int64_t warmup_steps_ = 0;
  double warmup_start_ = 1;
};

}  // namespace dtrain::engine
