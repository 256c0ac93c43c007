#include "gathered_bucket.hpp"

#include <ATen/ops/empty.h>

#include "dtrain/engine/core/spill.hpp"

namespace dtrain::engine {
namespace {

c10::StorageImpl& storage_of(const Tensor& tensor) { return *tensor.storage().unsafeGetStorageImpl(); }

void free_storage(const Tensor& tensor) {
  storage_of(tensor).set_data_ptr_noswap({nullptr, tensor.device()});
}

}  // namespace

GatheredBucket::GatheredBucket(const FlatParameters& parameters, size_t bucket, const std::string& block,
                               Group& group)
    : group_(group) {
  const FlatParameters::Bucket& layout = parameters.buckets()[bucket];
  shard_ = layout.owned.of(parameters.values());
  whole_ = at::empty({layout.whole.size}, shard_.options());
  const Tensor absent = at::empty_like(whole_);
  for (const size_t index : layout.entries) {
    const FlatParameters::Entry& entry = parameters.entries()[index];
    members_.push_back({entry.tensor, entry.tensor.detach(),
                        FlatParameters::view(entry, whole_, layout.whole.begin),
                        FlatParameters::view(entry, absent, layout.whole.begin)});
  }
  free_storage(whole_);
  free_storage(absent);
  storage_of(absent).release_data_and_set_meta_custom_data_ptr_error_msg_(
      fmt::format("a parameter of {} was used outside its calls, and is sharded. List in parallel.blocks "
                  "only modules that "
                  "are called, and that alone use their parameters",
                  block));
  for (const Member& member : members_) member.parameter.set_data(member.absent);
}

// A gather that was broken off may still write, so its memory is left to whoever holds it last.
GatheredBucket::~GatheredBucket() {
  for (const Member& member : members_) member.parameter.set_data(member.kept);
}

void GatheredBucket::start_gather() {
  if (state_ != State::kReleased) return;
  storage_of(whole_).set_data_ptr_noswap(storage_of(whole_).allocator()->allocate(whole_.nbytes()));
  gathering_ = group_.all_gather(whole_, shard_);
  state_ = State::kGathering;
}

void GatheredBucket::finish_gather() {
  start_gather();
  if (state_ == State::kGathered) return;
  gathering_.wait();
  for (const Member& member : members_) member.parameter.set_data(member.gathered);
  state_ = State::kGathered;
}

void GatheredBucket::release() {
  if (state_ == State::kReleased) return;
  gathering_.wait();
  for (const Member& member : members_) member.parameter.set_data(member.absent);
  free_storage(whole_);
  state_ = State::kReleased;
}

void GatheredBucket::keep_whole() {
  for (Member& member : members_) member.kept = spilled(member.gathered);
}

std::vector<std::pair<Tensor, Tensor>> GatheredBucket::kept() const {
  std::vector<std::pair<Tensor, Tensor>> pairs;
  pairs.reserve(members_.size());
  for (const Member& member : members_) pairs.emplace_back(member.parameter, member.kept);
  return pairs;
}

}  // namespace dtrain::engine
