#include "dtrain/engine/parallel/sharding.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include "dtrain/common/phrases.hpp"

namespace dtrain::engine {
namespace {

/// Every rank owns everything, as in DDP.
class Replicated : public Sharding {
 public:
  Replicated(Model& model, const std::vector<NamedParameter>& parameters, int64_t bucket_bytes, Group& group)
      : Sharding(model, {parameters, bucket_bytes, /*shard=*/0, /*shards=*/1}, group) {}

  Tensor local_gradients(const FlatParameters::Bucket& bucket, const Tensor& owned) const override {
    return bucket.whole.of(owned);
  }
  bool keeps_local_gradients() const override { return true; }

  Reduction reduce(const Tensor& local, const Tensor& place) const override {
    return {group().all_reduce(local), local.dtype() == place.dtype() ? place : local};
  }

  void sum_over_shards(const Tensor&) const override {}
  void share_updates() const override {}

  bool gathers_together() const override { return false; }
  bool gets_whole_state() const override { return true; }
  Tensor gather(const Tensor& owned) const override {
    return owned.to(at::kCPU, /*non_blocking=*/false, /*copy=*/true);
  }
};

/// Every rank holds all the parameters.
class Zero : public Sharded {
 public:
  Zero(Model& model, const std::vector<NamedParameter>& parameters, int64_t bucket_bytes, Group& group,
       bool shards_gradients)
      : Sharded(model, {parameters, bucket_bytes, group.rank(), group.size()}, group),
        shards_gradients_(shards_gradients) {}

  bool keeps_local_gradients() const override { return !shards_gradients_; }

  void share_updates() const override {
    const Tensor& values = parameters().values();
    std::vector<Work> gathers;
    for (const auto& bucket : parameters().buckets()) {
      gathers.push_back(group().all_gather(bucket.whole.of(values), bucket.mine.of(values)));
    }
    for (Work& gather : gathers) gather.wait();
  }

 private:
  bool shards_gradients_;
};

}  // namespace

std::string Sharding::describe() const { return counted(parameters_.buckets().size(), "gradient bucket"); }

NamedTensors Sharding::save(const std::string& prefix) {
  NamedTensors copies;
  if (!gets_whole_state()) return copies;
  for (const auto& [name, tensor] : state_dict(model_)) {
    copies[prefix + name] = tensor.to(at::kCPU, /*non_blocking=*/false, /*copy=*/true);
  }
  return copies;
}

Tensor Sharded::local_gradients(const FlatParameters::Bucket& bucket, const Tensor& owned) const {
  return at::zeros({bucket.whole.size}, owned.options());
}

Sharding::Reduction Sharded::reduce(const Tensor& local, const Tensor& place) const {
  const Tensor sum = local.dtype() == place.dtype() ? place : at::empty_like(place, local.options());
  return {group().reduce_scatter(sum, local), sum};
}

Tensor Sharded::gather(const Tensor& owned) const {
  Tensor flat = gets_whole_state() ? at::empty({owned.numel() * group().size()}) : Tensor();
  for (const auto& bucket : parameters().buckets()) {
    const Tensor whole = at::empty({bucket.whole.size}, owned.options());
    group().all_gather(whole, bucket.owned.of(owned)).wait();
    const Tensor received = group().receive(group().download(flat.defined() ? whole : whole.narrow(0, 0, 0)));
    if (flat.defined()) bucket.whole.of(flat).copy_(received);
  }
  return flat;
}

std::unique_ptr<Sharding> Sharding::make(ShardingStrategy strategy, Model& model,
                                         const std::vector<NamedParameter>& parameters, int64_t bucket_bytes,
                                         Group& group) {
  if (is_replicated(strategy) || group.size() == 1) {
    return std::make_unique<Replicated>(model, parameters, bucket_bytes, group);
  }
  return std::make_unique<Zero>(model, parameters, bucket_bytes, group,
                                strategy == ShardingStrategy::kGradients);
}

}  // namespace dtrain::engine
