#include "tensor_pool.hpp"

#include <sys/mman.h>

#include <map>
#include <mutex>

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include "dtrain/common/error.hpp"
#include "dtrain/common/phrases.hpp"

namespace dtrain::engine {
namespace {

class PoolAllocator : public c10::Allocator {
 public:
  /// It is never destroyed nor taken out, since what it has given may be freed at any time.
  static PoolAllocator& get() {
    static auto* const kOnly = new PoolAllocator();
    return *kOnly;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes < kLeastBytes || !is_on_ ? c10::alloc_cpu(bytes) : take(bytes);
    return {data, data, release, at::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* destination, const void* source, size_t count) const override {
    default_copy_data(destination, source, count);
  }

  void turn(bool on) {
    const std::scoped_lock lock(mutex_);
    is_on_ = on;
    most_used_bytes_ = 0;
    shrink();
  }

 private:
  static constexpr size_t kLeastBytes = size_t{1} << 20;

  void* take(size_t bytes) {
    const std::scoped_lock lock(mutex_);
    used_bytes_ += bytes;
    most_used_bytes_ = std::max(most_used_bytes_, used_bytes_);
    if (const auto kept = free_.extract(bytes)) {
      free_bytes_ -= bytes;
      return used_.emplace(kept.mapped(), bytes).first->first;
    }
    shrink();
    void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) {
      used_bytes_ -= bytes;
      throw Error("out of memory: cannot allocate {}. Use more workers or a smaller batch",
                  bytes_text(bytes));
    }
    ::madvise(data, bytes, MADV_HUGEPAGE);  // Fewer faults, where the kernel allows it.
    return used_.emplace(data, bytes).first->first;
  }

  /// The largest go first, so that few are lost.
  void shrink() {
    while (!free_.empty() && used_bytes_ + free_bytes_ > most_used_bytes_) {
      const auto largest = free_.extract(std::prev(free_.end()));
      ::munmap(largest.mapped(), largest.key());
      free_bytes_ -= largest.key();
    }
  }

  static void release(void* data) {
    PoolAllocator& pool = get();
    const std::scoped_lock lock(pool.mutex_);
    const auto used = pool.used_.extract(data);
    if (!used) return c10::free_cpu(data);
    pool.used_bytes_ -= used.mapped();
    pool.free_bytes_ += used.mapped();
    pool.free_.emplace(used.mapped(), data);
    pool.shrink();
  }

  std::atomic<bool> is_on_ = false;
  std::mutex mutex_;
  std::map<void*, size_t> used_;
  std::multimap<size_t, void*> free_;
  size_t used_bytes_ = 0, free_bytes_ = 0, most_used_bytes_ = 0;
};

}  // namespace

TensorPool::TensorPool() {
  PoolAllocator::get().turn(true);
  c10::SetCPUAllocator(&PoolAllocator::get());
}

TensorPool::~TensorPool() { PoolAllocator::get().turn(false); }

}  // namespace dtrain::engine
