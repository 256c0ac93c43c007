#pragma once

#include <memory>

#include "dtrain/engine/collectives/group.hpp"
#include "dtrain/engine/models/model.hpp"
#include "dtrain/engine/parallel/flat_parameters.hpp"

namespace dtrain::engine {

/// What the ranks divide among them: nothing, the optimizer's state (ZeRO-1), the gradients too (ZeRO-2), or
/// the parameters as well (ZeRO-3).
enum class ShardingStrategy { kNone, kOptimizer, kGradients, kParameters };

/// Whether each rank holds the whole state, which then outlives any of them.
inline bool is_replicated(ShardingStrategy strategy) { return strategy == ShardingStrategy::kNone; }

/// Lays the parameters out for one group, and alone knows which rank holds what.
class Sharding {
 public:
  /// A bucket's sum on its way to the rank that owns it.
  struct Reduction {
    Work work;
    Tensor sum;  ///< This rank's share: the place that was offered, if that can take it.
  };

  using Send = std::function<void(size_t bucket)>;

  /// For all strategies but kParameters, which is FullSharding's. `parameters` are those to train.
  static std::unique_ptr<Sharding> make(ShardingStrategy strategy, Model& model,
                                        const std::vector<NamedParameter>& parameters, int64_t bucket_bytes,
                                        Group& group);
  virtual ~Sharding() = default;

  const FlatParameters& parameters() const { return parameters_; }
  /// Whether the local gradients are already their own sum, in their place.
  virtual bool alone() const { return group_.size() == 1; }

  /// Whether a rank has only pieces of the parameters. Passes then have collectives in them, so every rank
  /// must make each, and what is saved is those pieces.
  virtual bool holds_pieces() const { return false; }
  /// Such as "2 gradient buckets".
  virtual std::string describe() const;

  /// A pass, or an evaluation, lies between these. If it holds_pieces(), `send` is called for each bucket
  /// once its gradients are in, and again if more come. An evaluation gives none.
  virtual void begin_pass(const Send& /*send*/) {}
  virtual void begin_backward() {}
  virtual void end_pass() {}

  /// Views of the model's state_dict. If it holds_pieces(), all ranks must call this, and those that have not
  /// `wanted` the parameters get only the buffers. The others' models are left with them.
  virtual NamedTensors weights(bool /*wanted*/) { return state_dict(model_); }
  /// This rank's part in saving those, under `prefix`: host copies, or views of its pieces.
  virtual NamedTensors save(const std::string& prefix);
  virtual void load(const NamedTensors& state, const std::string& prefix) {
    load_state_dict(model_, state, prefix);
  }

  /// Where this rank adds up a bucket's gradients, before they are summed into `owned`.
  virtual Tensor local_gradients(const FlatParameters::Bucket& bucket, const Tensor& owned) const = 0;
  /// Whether those stay allocated once they have been sent.
  virtual bool keeps_local_gradients() const = 0;
  /// Starts summing a bucket. `place` is its part of the owned buffer.
  virtual Reduction reduce(const Tensor& local, const Tensor& place) const = 0;
  /// Turns a figure of an owned buffer into one of the whole, the same on all ranks.
  virtual void sum_over_shards(const Tensor& figure) const = 0;
  /// Gives every rank the parameters that the others have updated.
  virtual void share_updates() const = 0;

  /// Whether all ranks must call gather() for any to get the result.
  virtual bool gathers_together() const = 0;
  virtual bool gets_whole_state() const = 0;
  /// A flat copy of an owned buffer, on the host. Undefined unless this rank gets_whole_state().
  virtual Tensor gather(const Tensor& owned) const = 0;

 protected:
  Sharding(Model& model, FlatParameters parameters, Group& group)
      : model_(model), parameters_(std::move(parameters)), group_(group) {}

  Model& model() const { return model_; }
  Group& group() const { return group_; }

 private:
  Model& model_;
  FlatParameters parameters_;
  Group& group_;
};

/// Every rank updates one shard of each bucket.
class Sharded : public Sharding {
 public:
  Tensor local_gradients(const FlatParameters::Bucket& bucket, const Tensor& owned) const override;
  Reduction reduce(const Tensor& local, const Tensor& place) const override;
  void sum_over_shards(const Tensor& figure) const override { group().all_reduce(figure).wait(); }

  bool gathers_together() const override { return true; }
  bool gets_whole_state() const override { return group().rank() == 0; }
  Tensor gather(const Tensor& owned) const override;

 protected:
  using Sharding::Sharding;
};

}  // namespace dtrain::engine
