#include "dtrain/engine/parallel/flat_buffers.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "dtrain/engine/core/rounding.hpp"

namespace dtrain::engine {

FlatBuffers::FlatBuffers(const std::vector<Tensor>& buffers, at::Device device) {
  std::map<at::ScalarType, std::vector<Tensor>> kinds;
  for (const Tensor& buffer : buffers) kinds[buffer.scalar_type()].push_back(buffer);
  int64_t total = 0;
  for (const auto& [type, members] : kinds) {
    int64_t size = 0;
    for (const Tensor& buffer : members) size += round_up(buffer.numel(), 4);
    const Tensor& flat = by_type_.emplace_back(at::zeros({size}, at::device(device).dtype(type)));
    int64_t begin = 0;
    for (const Tensor& buffer : members) {
      buffer.set_data(flat.narrow(0, begin, buffer.numel()).view(buffer.sizes()).copy_(buffer));
      begin += round_up(buffer.numel(), 4);
    }
    total += size;
  }
  settled_ = at::empty({total}, at::device(device).dtype(at::kDouble));
  pack(settled_);
}

void FlatBuffers::pack(const Tensor& packed) const {
  int64_t begin = 0;
  for (const Tensor& flat : by_type_) {
    packed.narrow(0, begin, flat.numel()).copy_(flat);
    begin += flat.numel();
  }
}

void FlatBuffers::adopt(const Tensor& packed) {
  settled_ = packed;
  roll_back();
}

void FlatBuffers::roll_back() const {
  int64_t begin = 0;
  for (const Tensor& flat : by_type_) {
    flat.copy_(settled_.narrow(0, begin, flat.numel()));
    begin += flat.numel();
  }
}

}  // namespace dtrain::engine
