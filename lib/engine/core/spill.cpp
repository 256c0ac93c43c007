#include "dtrain/engine/core/spill.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <condition_variable>
#include <map>

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include "dtrain/common/environment.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/common/unique_fd.hpp"
#include "dtrain/engine/core/errors.hpp"

namespace dtrain::engine {
namespace {

class FileAllocator : public c10::Allocator {
 public:
  /// It is never destroyed, since tensors may outlive any object.
  static FileAllocator& get() {
    static auto* const kOnly = new FileAllocator();
    return *kOnly;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = bytes < kLeastBytes ? c10::alloc_cpu(bytes) : map_file(bytes);
    return {data, data, release, at::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* destination, const void* source, size_t count) const override {
    default_copy_data(destination, source, count);
  }

  /// The files keep their contents, so this loses nothing.
  void evict() {
    const std::scoped_lock lock(mutex_);
    for (const auto& [data, bytes] : mappings_) ::madvise(data, bytes, MADV_DONTNEED);
  }

 private:
  static constexpr size_t kLeastBytes = size_t{256} << 10;

  void* map_file(size_t bytes) {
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
    const std::scoped_lock lock(mutex_);
    mappings_[data] = bytes;
    return data;
  }

  static void release(void* data) {
    const std::scoped_lock lock(get().mutex_);
    const auto mapping = get().mappings_.extract(data);
    mapping ? static_cast<void>(::munmap(data, mapping.mapped())) : c10::free_cpu(data);
  }

  std::mutex mutex_;
  std::map<void*, size_t> mappings_;
};

}  // namespace

SpillEviction::SpillEviction()
    : thread_([](const std::stop_token& stop) {
        constexpr std::chrono::milliseconds kInterval{20};
        std::mutex mutex;
        std::unique_lock lock(mutex);
        while (!stop.stop_requested()) {
          std::condition_variable_any().wait_for(lock, stop, kInterval, [] { return false; });
          FileAllocator::get().evict();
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
