#include "buffer.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "dtrain/common/error.hpp"
#include "dtrain/common/random_hex.hpp"

namespace dtrain::state {
namespace {

std::shared_ptr<Buffer> allocate(UniqueFd file, uint64_t capacity, std::string_view where) {
  const int error = file ? ::posix_fallocate(file.get(), 0, static_cast<off_t>(capacity)) : errno;
  if (error != 0) throw Error("cannot take {} MiB in {}: {}", capacity >> 20, where, error_text(error));
  return std::make_shared<Buffer>(std::move(file), capacity);
}

}  // namespace

Buffer::Mapping::Mapping(int fd, size_t size, int protection) {
  void* start = ::mmap(nullptr, size, protection, MAP_SHARED | MAP_POPULATE, fd, 0);
  if (start == MAP_FAILED) throw Error("cannot map {} bytes of state: {}", size, error_text());
  bytes_ = {static_cast<char*>(start), size};
}

Buffer::Mapping::~Mapping() { ::munmap(bytes_.data(), bytes_.size()); }

std::shared_ptr<Buffer> Buffer::in_memory(uint64_t capacity) {
  // glibc has no wrapper before 2.27.
  UniqueFd file(static_cast<int>(::syscall(SYS_memfd_create, "dtrain-state", MFD_CLOEXEC)));
  return allocate(std::move(file), capacity, "memory");
}

std::shared_ptr<Buffer> Buffer::in_folder(const std::filesystem::path& folder, uint64_t capacity) {
  const std::filesystem::path name = folder / fmt::format(".buffer-{}", random_hex(8));
  UniqueFd file(::open(name.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (file) ::unlink(name.c_str());
  return allocate(std::move(file), capacity, folder.native());
}

std::shared_ptr<Buffer> Buffer::of_file(const std::filesystem::path& file) {
  UniqueFd open(::open(file.c_str(), O_RDONLY | O_CLOEXEC));
  const off_t size = open ? ::lseek(open.get(), 0, SEEK_END) : -1;
  if (size < 0) throw Error("cannot read {}: {}", file.native(), error_text());
  return std::make_shared<Buffer>(std::move(open), size);
}

std::string Buffer::path() const { return fmt::format("/proc/{}/fd/{}", ::getpid(), file_.get()); }

Buffer::Mapping Buffer::read() const { return {file_.get(), size_, PROT_READ}; }
Buffer::Mapping Buffer::write() const { return {file_.get(), size_, PROT_READ | PROT_WRITE}; }

}  // namespace dtrain::state
