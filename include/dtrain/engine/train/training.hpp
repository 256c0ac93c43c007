#pragma once

#include "dtrain/engine/train/job.hpp"
#include "dtrain/engine/train/supervisor.hpp"

namespace dtrain::engine {

class Attempt;
class OutputWriter;

/// Of a job that has finished.
struct TrainingResult {
  int64_t steps = 0;
  std::optional<Evaluation> evaluation;
};

/// One worker's part in a job, through all the attempts that the worker survives.
class Training {
 public:
  /// One that `regroups` outlives a broken attempt, and offers its state to the next if that is whole.
  Training(const Job& job, Supervisor& supervisor, bool regroups);
  /// Cuts off the other ranks and waits for the disk, so tell of any error first.
  ~Training();

  /// Takes part in one attempt. Returns true if the job has finished, and false if it was asked to stop and
  /// its state is saved. After GroupBroken or Interrupted it may be called again.
  bool run(const Placement& placement);

  TrainingResult outcome() const;

  /// Between attempts: writes a checkpoint of the state that it kept, if it can still write the output.
  void save_alone();

  /// For a spare: runs a throwaway pass, so that kernels are compiled and memory is touched ahead of need.
  void warm_up(int ranks);

 private:
  void leave();

  const Job& job_;
  Supervisor& supervisor_;
  bool regroups_;
  std::optional<at::Device> device_;  ///< Chosen by the first attempt.
  std::optional<TensorFile> kept_;    ///< The state between attempts.
  NamedTensors initial_;              ///< With sharded parameters: the model as it was built.
  std::unique_ptr<OutputWriter> output_writer_;
  std::unique_ptr<Attempt> attempt_;
};

}  // namespace dtrain::engine
