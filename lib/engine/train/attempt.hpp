#pragma once

#include "dtrain/engine/train/training.hpp"
#include "loop.hpp"

namespace dtrain::engine {

/// One process group's share of the training: it agrees on the job and on a state, and trains from there.
/// Any call but the last four may throw GroupBroken or Interrupted.
class Attempt {
 public:
  /// Waits for all the ranks.
  Attempt(const Job& job, Supervisor& supervisor, OutputWriter& output_writer, const Placement& placement,
          at::Device device);

  /// `kept` is the state that this worker has from an earlier attempt. If it `regroups`, it may keep this
  /// one's. With sharded parameters, `initial` has the model as it was built.
  void join(const std::optional<TensorFile>& kept, bool regroups, const NamedTensors& initial);
  /// Returns whether the job has finished. Otherwise it was asked to stop, and has saved.
  bool run();

  const TrainingResult& outcome() const { return outcome_; }
  void disconnect() { group_.disconnect(); }
  bool joined() const { return loop_.has_value(); }
  /// The state as of the last finished step, of a job that is not sharded.
  TensorFile snapshot() { return loop_->snapshot(); }

 private:
  struct Origin {
    TensorFile state;
    bool is_saved = false;
  };

  Origin from_memory(const std::optional<TensorFile>& kept, const std::vector<int64_t>& progress, int source);
  /// The newer of the state client's state and the checkpoint, or else the start.
  Origin from_outside();
  /// The same where each rank reads its own shards.
  Origin from_shards(const NamedTensors& initial);
  /// The newer of the two, as rank 0 has them. Nothing if there is neither.
  Origin choose(std::optional<TensorFile> checkpoint);
  void finish();

  const Job& job_;
  Supervisor& supervisor_;
  OutputWriter& output_writer_;
  Placement placement_;
  at::Device device_;
  Group group_;
  std::unique_ptr<StateClient> state_client_;
  std::optional<Loop> loop_;
  TrainingResult outcome_;
};

}  // namespace dtrain::engine
