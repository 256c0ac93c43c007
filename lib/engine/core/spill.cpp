#include "dtrain/engine/core/spill.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <condition_variable>

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include "dtrain/common/environment.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/common/unique_fd.hpp"
#include "dtrain/engine/core/errors.hpp"
#include "dtrain/engine/core/large_allocator.hpp"

namespace dtrain::engine {
namespace {

struct MappedFiles {
  static bool serves(size_t bytes) { return bytes >= size_t{256} << 10; }

  static void* take(size_t bytes) {
    const std::string chosen = variable("TMPDIR");
    const std::string folder = chosen.empty() ? "/var/tmp" : chosen;
    std::string name = folder + "/dtrain-XXXXXX";
    const UniqueFd file(::mkostemp(name.data(), O_CLOEXEC));
    if (file) ::unlink(name.c_str());
    const int error = file ? ::posix_fallocate(file.get(), 0, static_cast<off_t>(bytes)) : errno;
    void* data =
        error == 0 ? ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0) : nullptr;
    if (data == nullptr || data == MAP_FAILED) {
      throw PermanentError(
          "cannot put {} of the model in {}: {}. Set TMPDIR to a local disk with room for it",
          bytes_text(bytes), folder, error_text(error != 0 ? error : errno));
    }
    return data;
  }

  static void give_back(void* data, size_t bytes) { ::munmap(data, bytes); }
};

using FileAllocator = LargeAllocator<MappedFiles>;

/// The files keep their contents, so this loses nothing.
void evict(const MappedFiles& /*files*/, const FileAllocator::Blocks& blocks) {
  for (const auto& [data, bytes] : blocks) ::madvise(data, bytes, MADV_DONTNEED);
}

}  // namespace

SpillEviction::SpillEviction()
    : thread_([](const std::stop_token& stop) {
        constexpr std::chrono::milliseconds kInterval{20};
        std::mutex mutex;
        std::unique_lock lock(mutex);
        while (!stop.stop_requested()) {
          std::condition_variable_any().wait_for(lock, stop, kInterval, [] { return false; });
          FileAllocator::get().visit(evict);
        }
      }) {}

SpillAllocation::SpillAllocation() : before_(c10::GetCPUAllocator()) {
  c10::SetCPUAllocator(&FileAllocator::get());
}

SpillAllocation::~SpillAllocation() { c10::SetCPUAllocator(before_); }

at::Tensor spilled(const at::Tensor& tensor) {
  if (tensor.storage().allocator() == &FileAllocator::get() && tensor.is_contiguous()) return tensor.detach();
  const at::Tensor copy =
      at::detail::empty_generic(tensor.sizes(), &FileAllocator::get(),
                                c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.scalar_type(), {});
  return copy.copy_(tensor.detach());
}

}  // namespace dtrain::engine
