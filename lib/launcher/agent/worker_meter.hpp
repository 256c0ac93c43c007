#pragma once

#include <deque>
#include <optional>

#include "dtrain/launcher/os/processes.hpp"
#include "dtrain/launcher/report/diagnosis/evidence.hpp"
#include "dtrain/launcher/report/diagnosis/slow_ranks.hpp"

namespace dtrain::agent {

/// Pure. Makes a worker's figures of what it tells of its steps, and of its use of the CPU.
class WorkerMeter {
 public:
  /// `usage` is what its process has used before this attempt.
  explicit WorkerMeter(double now = 0, const os::Usage& usage = {}) : older_{now, usage}, newer_(older_) {}

  /// Returns the timing of its usual steps, without the rank and its GPU. Its weight is 0 if there were none.
  report::RankTiming add(const channel::Figures& figures, const os::Usage& usage, double now);
  /// `usage` is nothing once the process has gone.
  report::RankFigures figures(const std::optional<os::Usage>& usage, double now);

 private:
  struct Reading {
    double time = 0;
    os::Usage usage;
  };
  /// One Figures.
  struct Entry {
    Reading reading;
    int64_t steps = 0;
    double step_time = 0;  ///< Of the last of them.
    double in_flight = 0;  ///< The sum over its sampled steps, by their weights.
    double weight = 0;
    bool spins = false;
  };

  double usual_step_seconds() const;
  void note(const Reading& reading);

  std::deque<Entry> entries_;
  std::deque<double> step_seconds_;  ///< Of the latest sampled steps.
  /// For the use of the CPU. The older is at least a second before the newer.
  Reading older_;
  Reading newer_;
};

}  // namespace dtrain::agent
