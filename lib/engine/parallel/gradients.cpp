#include "dtrain/engine/parallel/gradients.hpp"

#include <ATen/ops/dot.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

namespace dtrain::engine {
namespace {

/// With no .grad to add to, autograd hands over its own tensor without a copy.
class Collector : public torch::autograd::PostAccumulateGradHook {
 public:
  Collector(Gradients& gradients, size_t entry) : gradients_(gradients), entry_(entry) {}

  void operator()(const Tensor& parameter) override {
    Tensor gradient = std::exchange(parameter.mutable_grad(), {});
    if (gradient.defined()) gradients_.add(entry_, gradient.is_sparse() ? gradient.to_dense() : gradient);
  }

 private:
  Gradients& gradients_;
  size_t entry_;
};

}  // namespace

Gradients::Gradients(const FlatParameters& parameters, ParallelOptions options, Group& group)
    : parameters_(parameters),
      options_(std::move(options)),
      group_(group),
      owned_(parameters.new_owned_buffer()),
      used_(parameters.entries().size()) {
  for (const auto& bucket : parameters.buckets()) {
    buckets_.push_back({.local = parameters.sharded() ? Tensor() : bucket.whole.of(owned_)});
  }
  for (size_t i = 0; i < used_.size(); ++i) {
    torch::autograd::impl::set_post_acc_grad_hooks(parameters.entries()[i].tensor,
                                                   std::make_unique<Collector>(*this, i));
  }
}

Gradients::~Gradients() {
  for (const auto& entry : parameters_.entries()) {
    torch::autograd::impl::set_post_acc_grad_hooks(entry.tensor, nullptr);
  }
}

void Gradients::expect_last_pass() {
  // An unused parameter holds its bucket back, which would change its order among SyncBatchNorm's
  // collectives.
  overlapping_ = !(options_.sync_batch_norm && options_.ddp.find_unused_parameters);
  for (size_t i = 0; i < buckets_.size(); ++i) buckets_[i].missing = parameters_.buckets()[i].entries.size();
}

Tensor Gradients::local_view(size_t entry) {
  const auto& parameter = parameters_.entries()[entry];
  const auto whole = parameters_.buckets()[parameter.bucket].whole;
  Tensor& local = buckets_[parameter.bucket].local;
  if (!local.defined()) local = at::zeros({whole.size}, owned_.options());
  return FlatParameters::view(parameter, local, whole.begin);
}

void Gradients::add(size_t entry, const Tensor& gradient) {
  if (used_[entry]) {
    local_view(entry).add_(gradient);
  } else {
    local_view(entry).copy_(gradient);
  }
  used_[entry] = true;
  if (!overlapping_) return;
  --buckets_[parameters_.entries()[entry].bucket].missing;
  while (sent_ < buckets_.size() && buckets_[sent_].missing == 0) send(sent_++);
}

void Gradients::send(size_t index) {
  const auto& layout = parameters_.buckets()[index];
  Bucket& bucket = buckets_[index];
  for (const size_t entry : layout.entries) {
    if (!used_[entry]) local_view(entry).zero_();
  }
  if (group_.size() == 1) return;
  const Tensor outgoing = bucket.local.to(options_.ddp.exchange_type);
  const bool converted = !outgoing.is_same(bucket.local);
  if (!parameters_.sharded()) {
    if (converted) bucket.summed = outgoing;
    group_.all_reduce(outgoing);
    return;
  }
  if (options_.shard == Sharding::kGradients) {
    wait();  // Lets go of the bucket before, so that only one is in flight.
    bucket.local.reset();
  }
  if (converted) bucket.summed = at::empty({layout.owned.size}, outgoing.options());
  group_.reduce_scatter(converted ? bucket.summed : layout.owned.of(owned_), outgoing);
}

std::vector<bool> Gradients::flush() {
  while (sent_ < buckets_.size()) send(sent_++);
  sent_ = 0;
  overlapping_ = false;
  return std::exchange(used_, std::vector<bool>(used_.size()));
}

void Gradients::wait() {
  group_.wait();
  for (size_t i = 0; i < buckets_.size(); ++i) {
    const Tensor summed = std::exchange(buckets_[i].summed, {});
    if (summed.defined()) parameters_.buckets()[i].owned.of(owned_).copy_(summed);
  }
}

Tensor Gradients::squared_norm() const {
  constexpr int64_t kLongestProduct = 1 << 20;  // Longer ones lose precision, and BLAS counts in 32 bits.
  Tensor sum = at::zeros({}, owned_.options().dtype(at::kDouble));
  for (const Tensor& part : owned_.split(owned_.is_cpu() ? kLongestProduct : kLongestProduct << 8)) {
    sum += at::dot(part, part);
  }
  if (parameters_.sharded()) {
    group_.all_reduce(sum);
    group_.wait();
  }
  return sum;
}

}  // namespace dtrain::engine
