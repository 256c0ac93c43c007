#pragma once

#include "checkpoint_policy.hpp"
#include "dtrain/engine/parallel/flat_buffers.hpp"
#include "dtrain/engine/parallel/gradients.hpp"
#include "dtrain/engine/train/job.hpp"

namespace dtrain::engine {

/// What the ranks tell each other in each step, beside their gradients: flags, each rank's part of the loss,
/// and which parameters were used.
class Summary {
 public:
  static constexpr int64_t kFlags = 5;

  Summary(PendingResult pending_result, int ranks) : receipt_(std::move(pending_result)), ranks_(ranks) {}

  /// The accessors are valid once this has returned.
  void await(Group& group) const { group.receive(receipt_); }

  Flags flags() const { return {values()[0] > 0, values()[1] > 0, values()[2] > 0, values()[4] > 0}; }
  bool buffers_may_have_changed() const { return values()[3] > 0; }
  std::span<const double> losses() const { return {values() + kFlags, static_cast<size_t>(ranks_)}; }
  double loss() const { return std::accumulate(losses().begin(), losses().end(), 0.0); }
  bool used(size_t parameter) const { return values()[kFlags + ranks_ + parameter] > 0; }

 private:
  const double* values() const { return receipt_.values().const_data_ptr<double>(); }

  PendingResult receipt_;
  int ranks_;
};

/// This rank's copy of the model, set up for one stage in one group. A step is backward(), exchange(),
/// await() and update(). Nothing that lasts changes before update(), which in an unsharded job needs no other
/// rank.
class Replica {
 public:
  Replica(const Job& job, const Stage& stage, at::Device device, Group& group);
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;
  ~Replica();

  /// Finds this rank's part of the gradient of the global batch's mean loss, times `scale`.
  void backward(const std::vector<Batch>& rounds, int64_t global_samples, int64_t step, double scale);

  Summary exchange(Flags flags);
  /// Blocks the host until the exchange is whole.
  void await(const Summary& summary);
  /// In its place, for a host that runs ahead of its device. Buffers that begin to change are then late by a
  /// step.
  void await_after_update(const Summary& summary);

  /// Returns false, having changed no weight, if the scaled gradients have overflowed.
  bool update(const Summary& summary, const std::vector<Rate>& rates, double scale);

  /// As of the last update: see Sharding::weights.
  NamedTensors weights(bool wanted = true);
  /// Host copies of those and of the optimizer's. If it saves_together(), all ranks must call this.
  /// With sharded parameters, they are views of this rank's pieces.
  NamedTensors save();
  bool saves_together() const { return sharding_->gathers_together(); }
  void load(const NamedTensors& tensors);

  /// See engine::evaluate.
  std::optional<Evaluation> evaluate(const Split& split, const Loader::Settings& loading,
                                     const std::function<bool()>& give_up);

  /// The name of an operation that kept passes from being repeatable, once.
  std::optional<std::string> take_unrepeatable() { return std::exchange(unrepeatable_, std::nullopt); }

  const Stage& stage() const { return stage_; }
  /// Such as "2 buckets, 1.5 MiB of optimizer state".
  std::string describe() const;

 private:
  std::unique_ptr<Sharding> make_sharding();
  Tensor term_weights(const std::vector<Batch>& rounds, int64_t global_samples);
  Tensor pass(const Batch& batch, const Tensor& weights, double scale);
  void prepare_gpu(const Batch& batch, const Tensor& weights);
  bool may_replay() const;
  bool gains_by_replay() const;
  std::vector<Tensor> differentiate(const Tree& inputs, int64_t samples);
  Tensor replayed_pass(const Batch& batch, const Tensor& weights, double scale);
  void track_buffers();
  bool unscale_and_clip(double scale);
  void resolve_unused(const Summary& summary);

  const Job& job_;
  const Stage& stage_;
  Trainable& trainable_;
  at::Device device_;
  Group& group_;
  std::shared_ptr<StatisticsPool> pool_;  ///< With SyncBatchNorm.
  std::unique_ptr<Sharding> sharding_;
  FlatBuffers buffers_;
  Gradients gradients_;
  Optimizer optimizer_;
  bool is_prepared_;  ///< A GPU is, by the first batch.
  std::optional<std::string> unrepeatable_;
  std::optional<Replay> replay_;

  // Of the step in progress.
  Tensor loss_;
  Tensor summed_buffers_;
  std::vector<bool> used_;
};

}  // namespace dtrain::engine
