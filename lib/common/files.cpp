#include "dtrain/common/files.hpp"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "dtrain/common/error.hpp"
#include "dtrain/common/random_hex.hpp"

namespace dtrain {

std::optional<std::string> read_file(const std::filesystem::path& path, size_t limit) {
  const UniqueFd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  return file ? read_all(file.get(), limit) : std::nullopt;
}

std::optional<std::string> read_all(int fd, size_t limit) {
  std::string contents;
  std::array<char, 16384> block;
  while (contents.size() < limit) {
    const auto bytes =
        read_block(fd, std::span(block).first(std::min(block.size(), limit - contents.size())));
    if (!bytes) return std::nullopt;
    contents += *bytes;
    if (bytes->size() < block.size()) break;
  }
  return contents;
}

std::optional<std::string_view> read_block(int fd, std::span<char> block) {
  size_t filled = 0;
  while (filled < block.size()) {
    const ssize_t count = ::read(fd, &block[filled], block.size() - filled);
    if (count == 0) break;
    if (count > 0) filled += count;
    if (count < 0 && errno != EINTR) return std::nullopt;
  }
  return std::string_view(block.data(), filled);
}

bool write_all(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(fd, bytes.data(), bytes.size());
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno == EAGAIN) {
      pollfd writable{.fd = fd, .events = POLLOUT};
      ::poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

UniqueFd replace_file(const std::filesystem::path& target, const std::filesystem::path& draft,
                      std::span<const std::string_view> parts, Survives survives, mode_t mode) {
  const bool sync = survives == Survives::kPowerCut;
  UniqueFd file(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!file) return {};
  const auto put = [&](std::string_view part) { return write_all(file.get(), part); };
  // NFS reports a full disk only when a descriptor is closed.
  const auto flush = [&] {
    return sync ? ::fsync(file.get()) : ::close(::fcntl(file.get(), F_DUPFD_CLOEXEC, 0));
  };
  if (!std::ranges::all_of(parts, put) || flush() != 0 || ::rename(draft.c_str(), target.c_str()) != 0) {
    const int error = errno;
    file.reset();
    ::unlink(draft.c_str());
    errno = error;
  } else if (sync) {
    const auto parent = std::filesystem::absolute(target).parent_path();
    const UniqueFd folder(::open(parent.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    ::fsync(folder.get());  // Some network file systems refuse; the rename has happened either way.
  }
  return file;
}

void write_file_atomically(const std::filesystem::path& path, std::string_view contents, mode_t mode) {
  // Random, because process ids repeat between hosts that share a folder.
  const std::string draft = fmt::format("{}.{}.tmp", path.native(), random_hex(8));
  if (!replace_file(path, draft, {&contents, 1}, Survives::kProcessDeath, mode)) {
    throw Error("cannot write {}: {}", path.native(), error_text());
  }
}

}  // namespace dtrain
