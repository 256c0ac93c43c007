#include "dtrain/engine/parallel/gradients.hpp"

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/dot.h>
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

Gradients::Gradients(Sharding& sharding, at::ScalarType exchange_type, bool overlap)
    : parameters_(sharding.parameters()),
      sharding_(sharding),
      exchange_type_(exchange_type),
      overlap_(overlap),
      owned_(parameters_.new_owned_buffer()),
      buckets_(parameters_.buckets().size()),
      used_(parameters_.entries().size()) {
  for (size_t i = 0; i < used_.size(); ++i) {
    torch::autograd::impl::set_post_acc_grad_hooks(parameters_.entries()[i].tensor,
                                                   std::make_unique<Collector>(*this, i));
  }
}

Gradients::~Gradients() {
  for (const auto& entry : parameters_.entries()) {
    torch::autograd::impl::set_post_acc_grad_hooks(entry.tensor, nullptr);
  }
}

void Gradients::expect_last_pass() {
  overlapping_ = overlap_;
  for (size_t i = 0; i < buckets_.size(); ++i) buckets_[i].missing = parameters_.buckets()[i].entries.size();
}

Tensor Gradients::local_view(size_t entry) {
  const auto& parameter = parameters_.entries()[entry];
  const auto& layout = parameters_.buckets()[parameter.bucket];
  Tensor& local = buckets_[parameter.bucket].local;
  if (!local.defined()) local = sharding_.local_gradients(layout, owned_);
  return FlatParameters::view(parameter, local, layout.whole.begin);
}

void Gradients::add(size_t entry, const Tensor& gradient) {
  if (!gradient.is_cpu()) {
    hold(entry, gradient);
  } else if (used_[entry]) {
    local_view(entry).add_(gradient);
  } else {
    local_view(entry).copy_(gradient);
  }
  used_[entry] = true;
  if (!overlapping_) return;
  --buckets_[parameters_.entries()[entry].bucket].missing;
  while (sent_ < buckets_.size() && buckets_[sent_].missing == 0) send(sent_++);
}

void Gradients::hold(size_t entry, const Tensor& gradient) {
  constexpr size_t kMostHeldBytes = 16 << 20;
  if (held_entries_.contains(entry)) store_held();
  Held& held = used_[entry] ? to_add_ : to_copy_;
  held.places.push_back(local_view(entry));
  held.gradients.push_back(gradient);
  held_entries_.insert(entry);
  held_bytes_ += gradient.nbytes();
  if (held_bytes_ > kMostHeldBytes) store_held();
}

void Gradients::store_held() {
  if (!to_copy_.places.empty()) at::_foreach_copy_(to_copy_.places, to_copy_.gradients);
  if (!to_add_.places.empty()) at::_foreach_add_(to_add_.places, to_add_.gradients);
  to_copy_ = to_add_ = {};
  held_entries_.clear();
  held_bytes_ = 0;
}

void Gradients::send(size_t index) {
  store_held();
  const auto& layout = parameters_.buckets()[index];
  Bucket& bucket = buckets_[index];
  for (const size_t entry : layout.entries) {
    if (!used_[entry] || !bucket.local.defined()) local_view(entry).zero_();
  }
  if (!sharding_.keeps_local_gradients()) {
    wait();  // Lets go of the bucket before, so that only one is in flight.
  }
  ++bucket.sums;
  if (sharding_.alone()) return;
  const Tensor outgoing = bucket.local.to(exchange_type_);
  if (!sharding_.keeps_local_gradients()) bucket.local.reset();
  const Tensor place = layout.owned.of(owned_);
  auto [sending, sum] = sharding_.reduce(outgoing, bucket.sums > 1 ? at::empty_like(place) : place);
  bucket.sending = std::move(sending);
  if (!sum.is_same(place)) bucket.summed = std::move(sum);
}

void Gradients::discard() {
  store_held();
  finish();
  used_.assign(used_.size(), false);
}

std::vector<bool> Gradients::flush() {
  for (size_t i = sent_; i < buckets_.size(); ++i) {
    if (buckets_[i].sums == 0) send(i);
    if (sharding_.keeps_local_gradients() || !buckets_[i].local.defined()) continue;
    throw UsageError("{} got a gradient after its block's backward pass. Choose other parallel.blocks",
                     parameters_.entries()[parameters_.buckets()[i].entries.front()].name);
  }
  sent_ = 0;
  overlapping_ = false;
  return std::exchange(used_, std::vector<bool>(used_.size()));
}

void Gradients::wait() {
  for (size_t i = 0; i < buckets_.size(); ++i) {
    buckets_[i].sending.wait();
    const Tensor summed = std::exchange(buckets_[i].summed, {});
    if (!summed.defined()) continue;
    const Tensor place = parameters_.buckets()[i].owned.of(owned_);
    buckets_[i].sums > 1 ? place.add_(summed) : place.copy_(summed);
  }
}

void Gradients::finish() {
  wait();
  for (Bucket& bucket : buckets_) bucket.sums = 0;
}

Tensor Gradients::squared_norm() const {
  constexpr int64_t kLongestProduct = 1 << 20;  // Longer ones lose precision, and BLAS counts in 32 bits.
  Tensor sum = at::zeros({}, owned_.options().dtype(at::kDouble));
  for (const Tensor& part : owned_.split(owned_.is_cpu() ? kLongestProduct : kLongestProduct << 8)) {
    sum += at::dot(part, part);
  }
  sharding_.sum_over_shards(sum);
  return sum;
}

}  // namespace dtrain::engine
