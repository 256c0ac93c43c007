#include "dtrain/engine/parallel/flat_buffers.hpp"

#include <algorithm>

#include <ATen/ops/zeros.h>

#include "dtrain/engine/core/rounding.hpp"

namespace dtrain::engine {

FlatBuffers::FlatBuffers(const std::vector<Tensor>& buffers, at::Device device) {
  std::map<at::ScalarType, std::vector<Tensor>> types;
  for (const Tensor& buffer : buffers) types[buffer.scalar_type()].push_back(buffer);
  for (const auto& [type, members] : types) {
    int64_t size = 0;
    for (const Tensor& buffer : members) {
      entries_.push_back({buffer, {live_.size(), size, round_up(buffer.numel(), 4)}});
      size += entries_.back().span.size;
    }
    live_.push_back(at::zeros({size}, at::device(device).dtype(type)));
    adopted_.push_back(live_.back().clone());
  }
  for (const Entry& entry : entries_) {
    const Tensor& buffer = entry.buffer;
    buffer.set_data(live(entry.span).narrow(0, 0, buffer.numel()).view(buffer.sizes()).copy_(buffer));
  }
  adopt_all();
}

bool FlatBuffers::may_have_changed() const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    return !entry.tracked && (!compared_ || entry.buffer._version() != entry.writes);
  });
}

Tensor FlatBuffers::changes() const {
  Tensor changes = at::zeros({std::ssize(entries_)}, at::kInt);
  auto* changed = changes.mutable_data_ptr<int>();
  for (const Entry& entry : entries_) {
    const bool same = entry.buffer._version() == entry.writes &&
                      live(entry.span).view(at::kByte).equal(adopted(entry.span).view(at::kByte));
    *changed++ = same ? 0 : 1;
  }
  return changes;
}

void FlatBuffers::track(const Tensor& changes) {
  const auto* changed = changes.const_data_ptr<int>();
  compared_ = true;
  tracked_.clear();
  size_ = 0;
  for (Entry& entry : entries_) {
    if (*changed++ != 0) entry.tracked = true;
    if (!entry.tracked) continue;
    const Span& span = entry.span;
    size_ += span.size;
    const bool adjoins = !tracked_.empty() && tracked_.back().type == span.type &&
                         tracked_.back().begin + tracked_.back().size == span.begin;
    if (adjoins) {
      tracked_.back().size += span.size;
    } else {
      tracked_.push_back(span);
    }
  }
}

void FlatBuffers::pack(const Tensor& packed) const {
  int64_t begin = 0;
  for (const Span& span : tracked_) {
    packed.narrow(0, begin, span.size).copy_(live(span));
    begin += span.size;
  }
}

void FlatBuffers::adopt(const Tensor& packed) const {
  int64_t begin = 0;
  for (const Span& span : tracked_) {
    live(span).copy_(adopted(span).copy_(packed.narrow(0, begin, span.size)));
    begin += span.size;
  }
}

void FlatBuffers::roll_back() const {
  for (size_t type = 0; type < live_.size(); ++type) live_[type].copy_(adopted_[type]);
}

void FlatBuffers::adopt_all() {
  for (size_t type = 0; type < live_.size(); ++type) adopted_[type].copy_(live_[type]);
  for (Entry& entry : entries_) entry.writes = entry.buffer._version();
}

}  // namespace dtrain::engine
