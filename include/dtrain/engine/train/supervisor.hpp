#pragma once

#include <memory>

#include "dtrain/engine/collectives/watch.hpp"

namespace dtrain::engine {

class StateClient;

/// The attempt has been ended from outside, or a stop has come before there was anything to save.
class Interrupted : public std::exception {};

/// All that a training needs from the program around it, which owns the process, its signals and its
/// launcher.
class Supervisor {
 public:
  virtual ~Supervisor() = default;

  /// Its check() throws Interrupted.
  virtual Watch& watch() = 0;
  /// Whether the job should save and stop.
  virtual bool stop_requested() const = 0;
  /// Whether it has been asked to save and go on, since the last call.
  virtual bool take_save_request() = 0;

  /// Null if no attempt can follow. Where workers `regroup`, it is seldom needed, and may be due less often.
  virtual std::unique_ptr<StateClient> open_state_client(int rank, bool regroup) = 0;

  /// The ranks are in step, so a stop must no longer interrupt: they will agree on when to stop.
  virtual void begin_training(bool on_gpu) = 0;
  /// What the loop does from now on, for profiles. `phase` must be a literal.
  virtual void enter(const char* phase) = 0;
  /// Called for every step.
  virtual void report_progress(const channel::Progress& progress) = 0;
  /// Called on rank 0 for every row of the log.
  virtual void report_scores(const channel::Scores& scores) = 0;
};

}  // namespace dtrain::engine
