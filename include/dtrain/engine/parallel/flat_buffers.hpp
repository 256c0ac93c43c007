#pragma once

#include <vector>

#include "dtrain/engine/core/tree.hpp"

namespace dtrain::engine {

/// A model's buffers. As in PyTorch's DDP, rank 0's are the true ones: each step ends by adopting them, so no
/// rank holds state of its own and a broken step can be undone.
///
/// Only *tracked* buffers travel: those that have been seen to change, as BatchNorm's statistics do and masks
/// do not. All ranks must track the same ones.
class FlatBuffers {
 public:
  FlatBuffers(const std::vector<Tensor>& buffers, at::Device device);

  /// Whether an untracked buffer may have changed. It reads no memory, only autograd's count of writes. Some
  /// kernels, LibTorch's batch_norm among them, write without counting, so this is true until the first
  /// track().
  bool may_have_changed() const;
  /// For each buffer, 1 if it was written or differs from what was last adopted. Waits for the device.
  Tensor changes() const;
  /// Adds the buffers whose entry is not 0.
  void track(const Tensor& changes);

  /// Of the tracked buffers, in elements.
  int64_t size() const { return size_; }
  /// As doubles, which hold any of their values exactly.
  void pack(const Tensor& packed) const;
  void adopt(const Tensor& packed) const;

  /// Goes back to what was last adopted.
  void roll_back() const;
  /// Adopts all the buffers as they are, after they were loaded.
  void adopt_all();

 private:
  /// Elements of one type, beside the copy of them that was last adopted.
  struct Span {
    size_t type;
    int64_t begin, size;
  };
  struct Entry {
    Tensor buffer;
    Span span;
    int64_t writes;
    bool tracked = false;
  };

  Tensor live(const Span& span) const { return live_[span.type].narrow(0, span.begin, span.size); }
  Tensor adopted(const Span& span) const { return adopted_[span.type].narrow(0, span.begin, span.size); }

  std::vector<Tensor> live_, adopted_;  ///< For each type.
  std::vector<Entry> entries_;
  std::vector<Span> tracked_;  ///< With neighbours joined.
  int64_t size_ = 0;
  bool compared_ = false;
};

}  // namespace dtrain::engine
