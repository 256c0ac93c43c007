#pragma once

// Which trials go on, and which is best. It has no clock and no I/O.
//
// This is ASHA (Li et al., 2020). A trial is judged at its rungs, which are its 1st, 4th, 16th... report of
// the metric, and goes on if it is in the best quarter of all that have reached that rung so far.

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "dtrain/common/channel.hpp"
#include "space.hpp"

namespace dtrain::sweep {

/// A value that is not finite is nothing, and worse than any other.
using Value = std::optional<double>;

/// One metric's reports from one trial, in bounded memory.
struct Curve {
  int64_t reports = 0;
  Value last;
  std::vector<Value> at_rungs;
  std::vector<std::pair<int64_t, double>> points;  ///< Steps and values, for drawing: every `spacing`th.
  int64_t spacing = 1;
};

struct Trial {
  enum class State { kFinished, kStopped, kRunning, kWaiting, kFailed };

  Point point;
  State state = State::kWaiting;
  int64_t steps = 0;
  double seconds = 0;
  std::string cause;  ///< Of a failure.
  std::map<std::string, Curve> curves;
};

struct Goal {
  /// The first of them that any trial has reported is the metric.
  std::vector<std::string> metrics;
  bool maximise = false;
  bool stops_early = true;
  /// The first rung. By default, rungs in the first sixteenth of a trial are left out as too early to tell.
  std::optional<int64_t> grace;
};

class TrialScheduler {
 public:
  /// Trials that have ended keep their place on the rungs.
  TrialScheduler(Goal goal, std::vector<Trial> trials);

  /// Marks the next waiting trial as running.
  std::optional<size_t> start_next();
  /// Returns whether the trial should now be stopped.
  bool add(size_t index, const channel::Scores& scores);
  /// A trial that finished with no report of the metric has failed.
  void end(size_t index, Trial::State state, double seconds, std::string cause);
  /// Forgets a running trial, which waits again.
  void requeue(size_t index);

  const Goal& goal() const { return goal_; }
  const std::vector<Trial>& trials() const { return trials_; }
  const std::string& metric() const { return goal_.metrics[std::min(chosen_, goal_.metrics.size() - 1)]; }
  Value value_of(const Trial& trial) const;

  /// Best first: those that finished, and then those that got furthest.
  std::vector<size_t> ranking() const;
  std::optional<size_t> best() const;

 private:
  void note(const Trial& trial);
  /// Returns whether the report is at a rung.
  bool append(Curve& curve, int64_t step, Value value) const;
  const Curve& curve_of(const Trial& trial) const;
  bool is_better(Value one, Value other) const;
  bool is_behind(const Curve& curve) const;

  Goal goal_;
  std::vector<Trial> trials_;
  size_t next_ = 0;
  size_t chosen_;  ///< Among goal_.metrics; their number until one is reported.
  std::optional<size_t> first_finished_;
  std::set<std::string> other_names_;  ///< That were reported, for a message.
  bool lacks_metric_ = false;          ///< A trial has finished, and none has ever reported it: so none will.
};

}  // namespace dtrain::sweep
