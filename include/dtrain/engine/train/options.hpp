#pragma once

#include <optional>

#include "dtrain/engine/data/loader.hpp"
#include "dtrain/engine/optim/scaler.hpp"
#include "dtrain/engine/parallel/options.hpp"

namespace dtrain::engine {

struct EarlyStopping {
  std::string metric;
  int64_t patience;  ///< In evaluations.
  double min_delta;
};

/// The `train` section, but for the training's length, which belongs to its stages.
struct TrainOptions {
  static TrainOptions read(const Options& options);

  /// How `samples` are cut into steps, and those among the ranks.
  Batching batching(int64_t samples, int ranks) const;
  /// That load ahead, in each worker.
  int threads(const Data& data) const { return data.threads.value_or(on_gpu ? 4 : 1); }
  /// For a worker of that place on `device`.
  Loader::Settings loading(const Data& data, int64_t samples, const Placement& placement,
                           at::Device device) const;
  at::Device device(const Placement& placement) const;

  int64_t global_batch = 1;
  std::optional<int64_t> micro_batch;
  bool on_gpu = false;
  at::ScalarType precision = at::kFloat;
  std::optional<LossScaler> scaler;  ///< With fp16.
  std::optional<double> clip_norm;
  std::optional<double> clip_value;
  std::optional<int64_t> eval_every;  ///< In steps. Otherwise after each epoch.
  std::optional<EarlyStopping> early_stopping;
  int64_t log_every = 1;
  bool tensorboard = true;
  bool channels_last = true;
  std::optional<bool> cuda_graph;  ///< Empty for `auto`: where one is safe and costs nothing.
  bool deterministic = true;
};

/// The `checkpoint` section.
struct CheckpointOptions {
  static CheckpointOptions read(const Options& options);

  std::optional<int64_t> every_steps;
  int64_t keep = 1;
  std::string best;  ///< The metric by which to keep the best weights; "" for none.
};

inline constexpr Range kSteps{1, 1e12};

}  // namespace dtrain::engine
