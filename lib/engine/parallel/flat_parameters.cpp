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
    : shards_(shards), is_whole_(true), entries_(parameters.size()) {
  std::vector<size_t> members;
  int64_t bytes = 0;
  for (size_t i = parameters.size(); i-- > 0;) {
    members.push_back(i);
    bytes += round_up(parameters[i].tensor.numel(), kAlignment) * int64_t{sizeof(float)};
    if (i > 0 && bytes < bucket_bytes) continue;
    add_bucket(parameters, std::exchange(members, {}), shard);
    bytes = 0;
  }
  values_ = at::zeros({size()}, parameters.at(0).tensor.options());
  for (const Entry& entry : entries_) {
    entry.tensor.set_data(view(entry, values_).copy_(entry.tensor.detach()));
  }
}

FlatParameters::FlatParameters(const std::vector<NamedParameter>& parameters,
                               const std::vector<std::vector<size_t>>& buckets, int shard, int shards,
                               at::Device device)
    : shards_(shards), is_whole_(false), entries_(parameters.size()) {
  for (const std::vector<size_t>& members : buckets) add_bucket(parameters, members, shard);
  values_ = at::zeros({size() / shards}, parameters.at(0).tensor.options().device(device));
  for (const Entry& entry : entries_) {
    own_values(entry).copy_(entry.tensor.detach().view(-1).narrow(0, entry.offset(), entry.mine.size));
  }
}

void FlatParameters::add_bucket(const std::vector<NamedParameter>& parameters,
                                const std::vector<size_t>& members, int shard) {
  Bucket& bucket = buckets_.emplace_back(Bucket{.whole = {size(), 0}, .entries = members});
  for (const size_t index : members) {
    const int64_t count = parameters[index].tensor.numel();
    entries_[index] = {parameters[index], buckets_.size() - 1, {size(), count}};
    bucket.whole.size += round_up(count, kAlignment);
  }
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
    if (!is_whole_ || entry.tensor.storage().is_alias_of(values_.storage())) continue;
    throw UsageError("the model has replaced the data of {}, so it cannot be trained. Change it in place",
                     entry.name);
  }
}

Tensor FlatParameters::new_owned_buffer() const { return at::zeros({size() / shards_}, values_.options()); }

Tensor FlatParameters::view(const Entry& entry, const Tensor& buffer, int64_t origin) {
  return buffer.as_strided(entry.tensor.sizes(), entry.tensor.strides(),
                           buffer.storage_offset() + entry.whole.begin - origin);
}

}  // namespace dtrain::engine
