#include "gathered_bucket.hpp"

#include <cstring>

#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include "dtrain/engine/core/spill.hpp"

namespace dtrain::engine {
namespace {

c10::StorageImpl& storage_of(const Tensor& tensor) { return *tensor.storage().unsafeGetStorageImpl(); }

void free_storage(const Tensor& tensor) {
  storage_of(tensor).set_data_ptr_noswap({nullptr, tensor.device()});
}

void fill_storage(const Tensor& tensor) {
  c10::StorageImpl& storage = storage_of(tensor);
  storage.set_data_ptr_noswap(storage.allocator()->allocate(storage.nbytes()));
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
  storage_of(absent).release_data_and_set_meta_custom_data_ptr_error_msg_(fmt::format(
      "a parameter of {} was used outside its calls, and is sharded. Name other blocks in parallel.blocks: "
      "modules that are called, and that alone use their parameters",
      block));
  for (const Member& member : members_) member.parameter.set_data(member.absent);
}

// A gather that was broken off may still write, so its memory is left to whoever holds it last.
GatheredBucket::~GatheredBucket() {
  for (const Member& member : members_) member.parameter.set_data(member.kept);
}

void GatheredBucket::start_gather() {
  if (state_ != State::kReleased) return;
  fill_storage(whole_);
  gathering_ = group_.all_gather(whole_, shard_);
  state_ = State::kGathering;
}

void GatheredBucket::finish_gather() {
  start_gather();
  if (state_ == State::kGathered) return;
  gathering_.wait();
  for (const Member& member : members_) member.parameter.set_data(member.gathered);
  std::erase_if(casts_, [](const Cast& cast) { return cast.copy.storage().use_count() == 1; });
  for (const auto& [source, copy] : casts_) {
    fill_storage(copy);
    copy.copy_(source);
  }
  state_ = State::kGathered;
}

void GatheredBucket::release() {
  if (state_ == State::kReleased) return;
  gathering_.wait();
  for (const Member& member : members_) member.parameter.set_data(member.absent);
  free_storage(whole_);
  for (const Cast& cast : casts_) free_storage(cast.copy);
  state_ = State::kReleased;
}

// By the bits, since a write through .data leaves no other trace.
Tensor GatheredBucket::has_changed() const {
  const auto flag = [&](bool value) { return at::full({}, value, shard_.options().dtype(at::kBool)); };
  const auto has_moved = [](const Member& member) { return !member.parameter.is_alias_of(member.gathered); };
  if (std::ranges::any_of(members_, has_moved)) return flag(true);
  const Tensor mine = whole_.narrow(0, group_.rank() * shard_.numel(), shard_.numel());
  if (mine.is_cpu()) {
    return flag(std::memcmp(mine.const_data_ptr(), shard_.const_data_ptr(), mine.nbytes()) != 0);
  }
  return (mine.view(at::kByte) != shard_.view(at::kByte)).any();
}

void GatheredBucket::offer_casts() {
  const at::DeviceType device = shard_.device().type();
  if (!at::autocast::is_autocast_enabled(device)) return;
  at::autocast::set_autocast_cache_enabled(true);
  const at::ScalarType type = at::autocast::get_autocast_dtype(device);
  for (const Member& member : members_) {
    if (!member.parameter.requires_grad() || member.parameter.dim() < 2) continue;
    const Tensor copy = at::autocast::cached_cast(type, member.parameter, device);
    // With a version of its own, since autograd would take the refill for a change.
    if (!copy.is_same(member.parameter)) casts_.push_back({member.gathered, copy.variable_data()});
  }
}

void GatheredBucket::withdraw_casts() {
  at::autocast::clear_cache();
  at::autocast::set_autocast_cache_enabled(false);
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
