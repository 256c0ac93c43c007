#pragma once

#include <vector>

#include "dtrain/engine/core/tree.hpp"

namespace dtrain::engine {

/// A model's buffers, such as BatchNorm's statistics. As in PyTorch's DDP, rank 0's are the true ones: each
/// step ends by adopting them, so no rank holds state of its own and a broken step can be undone.
class FlatBuffers {
 public:
  FlatBuffers(const std::vector<Tensor>& buffers, at::Device device);

  int64_t size() const { return settled_.numel(); }
  /// As doubles, which hold any of their values exactly.
  void pack(const Tensor& packed) const;
  void adopt(const Tensor& packed);
  /// Goes back to what was last adopted.
  void roll_back() const;

 private:
  std::vector<Tensor> by_type_;
  Tensor settled_;
};

}  // namespace dtrain::engine
