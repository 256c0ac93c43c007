#include "dtrain/engine/core/bytes.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <zlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "dtrain/common/error.hpp"
#include "dtrain/common/unique_fd.hpp"

namespace dtrain::engine {

Bytes unpack_file(const std::filesystem::path& path) {
  constexpr unsigned kBlock = 1 << 20;
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(::gzopen(path.c_str(), "rbe"), ::gzclose);
  if (!file) throw UsageError("cannot read {}: {}", path.native(), error_text());
  ::gzbuffer(file.get(), kBlock / 4);
  auto contents = std::make_shared<std::string>();
  int status = Z_OK;
  for (int count = 1; count > 0 && status == Z_OK; ::gzerror(file.get(), &status)) {
    const size_t size = contents->size();
    require_memory(3.0 * static_cast<double>(size), "unpacking " + path.native());
    contents->resize(size + kBlock);
    count = ::gzread(file.get(), contents->data() + size, kBlock);
    contents->resize(size + std::max(count, 0));
  }
  if (status != Z_OK) {
    throw UsageError("cannot unpack {}: it is {}; fetch it again", path.native(),
                     status == Z_BUF_ERROR ? "truncated" : "damaged");
  }
  return {*contents, contents};
}

Bytes map_file(const std::filesystem::path& path) {
  const UniqueFd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) {
    throw UsageError("cannot read {}: {}", path.native(), error_text());
  }
  if (!S_ISREG(status.st_mode)) throw UsageError("cannot read {}: it is not a file", path.native());
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return {};
  void* start = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (start == MAP_FAILED) throw UsageError("cannot map {}: {}", path.native(), error_text());
  return {{static_cast<const char*>(start), size}, {start, [size](void* mapped) { ::munmap(mapped, size); }}};
}

std::string checksum(std::span<const std::string_view> parts) {
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  for (const std::string_view part : parts) XXH3_64bits_update(&state, part.data(), part.size());
  return fmt::format("{:016x}", XXH3_64bits_digest(&state));
}

uint64_t checksum_number(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

void require_memory(double bytes, std::string_view what) {
  constexpr double kGiB = 1 << 30;
  static const auto kInstalled = static_cast<double>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
  if (bytes > kInstalled) {
    throw UsageError("{} is too large: it needs {:.4g} GiB of memory, and this machine has {:.3g}", what,
                     bytes / kGiB, kInstalled / kGiB);
  }
}

}  // namespace dtrain::engine
