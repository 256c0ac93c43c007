#pragma once

#include <map>
#include <mutex>

#include <c10/core/Allocator.h>
#include <c10/core/impl/alloc_cpu.h>

namespace dtrain::engine {

/// A CPU allocator that has its large blocks from a Source, and the rest from LibTorch. The Source has
/// `bool serves(bytes)`, and for use under a lock `void* take(bytes)` and `void give_back(data, bytes)`.
template <typename Source>
class LargeAllocator final : public c10::Allocator {
 public:
  using Blocks = std::map<void*, size_t>;

  /// It is never destroyed, since tensors may outlive any object.
  static LargeAllocator& get() {
    static auto* const kOnly = new LargeAllocator();
    return *kOnly;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = source_.serves(bytes) ? take(bytes) : c10::alloc_cpu(bytes);
    return {data, data, release, at::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* destination, const void* source, size_t count) const override {
    default_copy_data(destination, source, count);
  }

  /// Calls visit(source, its blocks in use) under the lock.
  void visit(auto visit) {
    const std::scoped_lock lock(mutex_);
    visit(source_, std::as_const(blocks_));
  }

 private:
  void* take(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    return blocks_.emplace(source_.take(bytes), bytes).first->first;
  }

  static void release(void* data) {
    LargeAllocator& self = get();
    const std::scoped_lock lock(self.mutex_);
    const auto block = self.blocks_.extract(data);
    block ? self.source_.give_back(data, block.mapped()) : c10::free_cpu(data);
  }

  std::mutex mutex_;
  Source source_;
  Blocks blocks_;
};

}  // namespace dtrain::engine
