#pragma once

#include <deque>

#include "dtrain/engine/data/loader.hpp"
#include "link.hpp"
#include "recorder.hpp"
#include "replica.hpp"
#include "state.hpp"

namespace dtrain::engine {

/// The training loop. One trainer lives through all the attempts that its worker survives.
class Trainer {
 public:
  /// One that `regroups` keeps its state when an attempt breaks, and offers it to the next.
  Trainer(const Job& job, Link& link, bool regroups) : job_(job), link_(link), regroups_(regroups) {}

  /// Takes part in one attempt. Returns true if the job has finished, and false if a signal has stopped it
  /// and its state is saved. Throws GroupBroken or Interrupted if the attempt ends otherwise.
  bool run(const Placement& placement);

  /// Between attempts: writes a checkpoint of the state that it kept, if it can still write the output.
  void save_alone();

  /// For a spare: runs a throwaway pass, so that kernels are compiled and memory is touched ahead of need.
  void warm_up(const Placement& placement);

 private:
  /// A step whose loss the host has yet to look at.
  struct Unsettled {
    Summary summary;
    Row row;
    int64_t samples;
  };

  void join(const Placement& placement);
  TensorFile agree_on_state();
  TensorFile starting_state();
  void leave();

  void train();
  void step(const std::vector<Batch>& rounds);
  void settle(size_t leaving);
  bool end_epoch();
  void judge(const Evaluation& evaluation);
  void finish();

  bool finished() const;
  bool checkpoint_due() const;
  void save();
  TensorFile snapshot();
  void log(const Row& row);
  Row row_now() const;
  void say(const std::string& line);
  void say_stopped(int64_t step);
  Loader::Settings loading(const Placement& placement) const;

  const Job& job_;
  Link& link_;
  bool regroups_;
  std::optional<at::Device> device_;  ///< Chosen by the first attempt.
  std::optional<TensorFile> kept_;    ///< The state between attempts.
  std::optional<Recorder> recorder_;

  // Of the attempt in progress.
  Placement placement_;
  std::optional<Group> group_;
  std::optional<Replica> replica_;
  State state_;
  bool joined_ = false;
  bool stopping_ = false;
  bool still_saving_ = false;
  bool save_requested_ = false;
  int64_t saved_progress_ = -1;
  std::deque<Unsettled> unsettled_;
};

}  // namespace dtrain::engine
