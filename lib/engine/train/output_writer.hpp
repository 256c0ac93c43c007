#pragma once

#include "dtrain/engine/checkpoint/checkpoints.hpp"
#include "dtrain/engine/checkpoint/shards.hpp"
#include "dtrain/engine/logs/metrics_log.hpp"
#include "messages.hpp"
#include "state.hpp"

namespace dtrain::engine {

inline State state_in(const TensorFile& file) { return State::decode(file.metadata.at(State::kKey)); }

/// The output folder and the console. Only rank 0's is open, and the others' calls do nothing.
class OutputWriter {
 public:
  explicit OutputWriter(const Job& job) : job_(job), messages_(job) {}

  /// Lets go of what an earlier attempt held, and opens if this worker is now rank 0. Throws UsageError.
  void reopen(const Placement& placement);
  bool is_open() const { return folder_.has_value(); }

  /// The newest checkpoint, in today's format. It is in pieces only for a job with sharded parameters.
  std::optional<TensorFile> load();
  /// Makes the logs end where `state` is. Throws UsageError if there is training left, and no room to save
  /// it.
  void begin(const State& state, bool finished);

  void log(const Row& row);
  void write_weights(const std::string& name, NamedTensors weights) const;

  /// Makes a checkpoint of shards that all ranks have written, and waits for the disk.
  void save_shards(Shards shards, const State& state);

  // As Checkpoints has them.
  void save(TensorFile state, int64_t step);
  void wait();
  bool busy();

  Messages& messages() { return messages_; }

 private:
  const Job& job_;
  Messages messages_;
  std::optional<OutputFolder> folder_;
  std::optional<Checkpoints> checkpoints_;
  std::optional<MetricsLog> metrics_;
};

}  // namespace dtrain::engine
