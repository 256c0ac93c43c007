#include "dtrain/launcher/os/pipe.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include <array>

#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/launcher/os/processes.hpp"

namespace dtrain::os {

Pipe open_pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw Error("cannot open a pipe: {}. Raise the limit on open files (ulimit -n).", error_text());
  }
  return {UniqueFd(ends[0]), UniqueFd(ends[1])};
}

Pipe open_socket_pair() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw Error("cannot open a socket: {}. Raise the limit on open files (ulimit -n).", error_text());
  }
  return {UniqueFd(ends[0]), UniqueFd(ends[1])};
}

void copy_in_background(UniqueFd source, const std::filesystem::path& file, std::optional<uint64_t> limit) {
  const UniqueFd target(::open(file.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  if (::fork() != 0) return;
  ::setsid();
  rename_process("job-output");
  close_descriptors_except({source.get(), target.get()});
  std::array<char, 16384> block;
  for (ssize_t count = 0; (count = ::read(source.get(), block.data(), block.size())) > 0;) {
    // By the file's size, since other streams add to it too. Reading goes on, or the writer would block.
    const auto size = static_cast<uint64_t>(::lseek(target.get(), 0, SEEK_END));
    const uint64_t room = limit ? *limit - std::min(*limit, size) : block.size();
    write_all(target.get(), {block.data(), std::min<size_t>(count, room)});
  }
  ::_exit(0);
}

void fill_standard_streams() {
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(fd, F_GETFD) < 0) ::open("/dev/null", O_RDWR);
  }
}

}  // namespace dtrain::os
