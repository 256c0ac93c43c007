#pragma once

#include <deque>

#include "checkpoint_policy.hpp"
#include "dtrain/engine/train/state_client.hpp"
#include "dtrain/engine/train/supervisor.hpp"
#include "output_writer.hpp"
#include "replica.hpp"

namespace dtrain::engine {

/// The training loop: steps, and the pauses between them in which it evaluates and changes stage.
///
/// Its state changes only once a step or a pause needs nothing more from other ranks. So whenever a
/// collective throws, snapshot() is a state from which the job can go on.
class Loop {
 public:
  struct Settings {
    Loader::Settings loading;
    bool runs_ahead = false;    ///< The host looks at a step's outcome only after it has started the next.
    bool starts_saved = false;  ///< The state that it starts from need not be saved.
    StateClient* state_client = nullptr;
  };

  Loop(const Job& job, Supervisor& supervisor, OutputWriter& output_writer, Group& group,
       const Settings& settings, State state, const NamedTensors& tensors);

  /// Until the job has finished or is asked to stop. Ends by starting a save.
  void run(BatchSource& source);

  /// Nothing, on all ranks, if one was asked to stop meanwhile.
  std::optional<Evaluation> evaluate();
  /// Writes the model's tensors to that file. If they are sharded, every rank's model is left with them too
  /// if `for_all`.
  void write_weights(const std::string& name, bool for_all);
  TensorFile snapshot();

  const Settings& settings() const { return settings_; }
  const State& state() const { return state_; }
  const Replica& replica() const { return *replica_; }

 private:
  /// A step whose outcome the host has yet to look at.
  struct Unsettled {
    Summary summary;
    Row row;
    int64_t samples;
  };

  void step(const std::vector<Batch>& rounds);
  void settle(size_t leaving);
  bool pause();
  void confirm_state();
  void save();
  void save_shards();
  void commit();
  void log(const Row& row);
  Row row_now() const;

  const Job& job_;
  Supervisor& supervisor_;
  OutputWriter& output_writer_;
  Group& group_;
  Settings settings_;
  State state_;
  CheckpointPolicy checkpoints_;
  std::optional<Replica> replica_;
  std::deque<Unsettled> unsettled_;
  bool stopping_ = false;
  bool has_scored_ = false;
  bool commit_due_ = false;
};

}  // namespace dtrain::engine
