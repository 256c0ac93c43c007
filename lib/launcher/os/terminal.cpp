#include "dtrain/launcher/os/terminal.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <termios.h>

#include <array>
#include <cstdlib>

#include "dtrain/common/environment.hpp"

namespace dtrain::os {

Pipe open_terminal_like(int terminal) {
  constexpr int kFlags = O_RDWR | O_NOCTTY | O_CLOEXEC;
  Pipe pipe{.reader = UniqueFd(::posix_openpt(kFlags))};
  std::array<char, 64> name{};
  if (pipe.reader && ::unlockpt(pipe.reader.get()) == 0 &&
      ::ptsname_r(pipe.reader.get(), name.data(), name.size()) == 0) {
    pipe.writer.reset(::open(name.data(), kFlags));
  }
  termios settings{};
  if (::tcgetattr(pipe.writer.get(), &settings) != 0) return open_pipe();
  settings.c_oflag &= ~OPOST;
  ::tcsetattr(pipe.writer.get(), TCSANOW, &settings);
  copy_window_size(terminal, pipe.reader.get());
  return pipe;
}

WindowSize window_size(int terminal) {
  winsize size{};
  if (::ioctl(terminal, TIOCGWINSZ, &size) != 0 || size.ws_row == 0 || size.ws_col == 0) return {};
  return {size.ws_row, size.ws_col};
}

void copy_window_size(int from, int to) {
  winsize size{};
  if (::ioctl(from, TIOCGWINSZ, &size) == 0) ::ioctl(to, TIOCSWINSZ, &size);
}

bool shows_colour(int fd) {
  return ::isatty(fd) != 0 && variable("NO_COLOR").empty() && variable("TERM") != "dumb";
}

int count_terminals() {
  const UniqueFd controlling(::open("/dev/tty", O_RDONLY | O_NOCTTY | O_NONBLOCK | O_CLOEXEC));
  return ::isatty(controlling.get()) + ::isatty(STDIN_FILENO) + ::isatty(STDOUT_FILENO) +
         ::isatty(STDERR_FILENO);
}

}  // namespace dtrain::os
