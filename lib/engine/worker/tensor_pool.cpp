#include "tensor_pool.hpp"

#include <sys/mman.h>

#include <c10/core/CPUAllocator.h>

#include "dtrain/common/error.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/engine/core/large_allocator.hpp"

namespace dtrain::engine {
namespace {

class Pool {
 public:
  bool serves(size_t bytes) const { return is_on_ && bytes >= size_t{1} << 20; }

  void* take(size_t bytes) {
    used_bytes_ += bytes;
    most_used_bytes_ = std::max(most_used_bytes_, used_bytes_);
    if (const auto kept = free_.extract(bytes)) {
      free_bytes_ -= bytes;
      return kept.mapped();
    }
    shrink();
    void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) {
      used_bytes_ -= bytes;
      throw Error("out of memory: cannot allocate {}. Use more workers or a smaller batch",
                  bytes_text(bytes));
    }
    ::madvise(data, bytes, MADV_HUGEPAGE);  // Fewer faults, where the kernel allows it.
    return data;
  }

  void give_back(void* data, size_t bytes) {
    used_bytes_ -= bytes;
    free_bytes_ += bytes;
    free_.emplace(bytes, data);
    shrink();
  }

  void turn(bool on) {
    is_on_ = on;
    most_used_bytes_ = 0;
    shrink();
  }

 private:
  /// The largest go first, so that few are lost.
  void shrink() {
    while (!free_.empty() && used_bytes_ + free_bytes_ > most_used_bytes_) {
      const auto largest = free_.extract(std::prev(free_.end()));
      ::munmap(largest.mapped(), largest.key());
      free_bytes_ -= largest.key();
    }
  }

  std::atomic<bool> is_on_ = false;
  std::multimap<size_t, void*> free_;
  size_t used_bytes_ = 0, free_bytes_ = 0, most_used_bytes_ = 0;
};

void turn(bool on) {
  LargeAllocator<Pool>::get().visit([on](Pool& pool, const auto& /*blocks*/) { pool.turn(on); });
}

}  // namespace

// The allocator stays in, since what it has given may be freed at any time.
TensorPool::TensorPool() {
  turn(true);
  c10::SetCPUAllocator(&LargeAllocator<Pool>::get());
}

TensorPool::~TensorPool() { turn(false); }

}  // namespace dtrain::engine
