#include "dtrain/engine/parallel/flat_parameters.hpp"

#include <algorithm>

#include <ATen/ops/zeros.h>

#include "dtrain/common/error.hpp"
#include "dtrain/engine/core/rounding.hpp"

namespace dtrain::engine {
namespace {

constexpr int64_t kAlignment = 16;  // Floats in a cache line.

}  // namespace

FlatParameters::FlatParameters(const std::vector<NamedParameter>& parameters, int64_t bucket_bytes, int shard,
                               int shards)
    : shards_(shards), entries_(parameters.size()), buckets_(1) {
  for (size_t i = parameters.size(); i-- > 0;) {
    Bucket& bucket = buckets_.back();
    const int64_t size = parameters[i].tensor.numel();
    entries_[i] = {parameters[i], buckets_.size() - 1, {bucket.whole.begin + bucket.whole.size, size}};
    bucket.entries.push_back(i);
    bucket.whole.size += round_up(size, kAlignment);
    if (i > 0 && bucket.whole.size * int64_t{sizeof(float)} < bucket_bytes) continue;
    close_bucket(bucket, shard);
    if (i > 0) buckets_.push_back({.whole = {bucket.whole.begin + bucket.whole.size, 0}});
  }
  const Span last = buckets_.back().whole;
  values_ = at::zeros({last.begin + last.size}, parameters.at(0).tensor.options());
  for (const Entry& entry : entries_) {
    entry.tensor.set_data(view(entry, values_).copy_(entry.tensor.detach()));
  }
}

void FlatParameters::close_bucket(Bucket& bucket, int shard) {
  bucket.whole.size = round_up(bucket.whole.size, kAlignment * shards_);
  bucket.owned = {bucket.whole.begin / shards_, bucket.whole.size / shards_};
  bucket.mine = {bucket.whole.begin + shard * bucket.owned.size, bucket.owned.size};
  const auto within = [&](int64_t place) {
    return std::clamp<int64_t>(place - bucket.mine.begin, 0, bucket.mine.size);
  };
  for (const size_t index : bucket.entries) {
    Entry& entry = entries_[index];
    const int64_t begin = within(entry.whole.begin);
    const int64_t size = within(entry.whole.begin + entry.whole.size) - begin;
    entry.mine = {bucket.mine.begin + begin, size};
    entry.owned = {bucket.owned.begin + begin, size};
  }
}

void FlatParameters::require_in_place() const {
  for (const Entry& entry : entries_) {
    if (entry.tensor.storage().is_alias_of(values_.storage())) continue;
    throw UsageError("the model has replaced the data of {}, so it cannot be trained. Change it in place",
                     entry.name);
  }
}

Tensor FlatParameters::new_owned_buffer() const {
  return at::zeros({values_.numel() / shards_}, values_.options());
}

Tensor FlatParameters::view(const Entry& entry, const Tensor& buffer, int64_t origin) {
  return buffer.as_strided(entry.tensor.sizes(), entry.tensor.strides(),
                           buffer.storage_offset() + entry.whole.begin - origin);
}

}  // namespace dtrain::engine
