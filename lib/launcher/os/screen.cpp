#include "dtrain/launcher/os/screen.hpp"

#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <array>

#include "dtrain/common/clock.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/launcher/os/terminal.hpp"

namespace dtrain::os {
namespace {

// The alternate screen, with no cursor and no wrapping.
constexpr std::string_view kEnter = "\x1b[?1049h\x1b[?25l\x1b[?7l";
constexpr std::string_view kLeave = "\x1b[?7h\x1b[?25h\x1b[?1049l";

void paint(const Screen::Draw& draw) {
  const auto [rows, columns] = window_size(STDOUT_FILENO);
  const std::vector<std::string> lines = draw(rows, columns);
  std::string text = "\x1b[H";
  for (size_t row = 0; row < rows; ++row) {
    text.append(row > 0 ? "\r\n" : "").append("\x1b[K").append(row < lines.size() ? lines[row] : "");
  }
  write_all(STDOUT_FILENO, text);
}

}  // namespace

Screen::Screen() {
  sigset_t watched{};
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGWINCH}) {
    ::sigaddset(&watched, number);
  }
  ::sigprocmask(SIG_BLOCK, &watched, &signals_before_);
  signals_.reset(::signalfd(-1, &watched, SFD_CLOEXEC));
  if (termios keyboard{}; ::tcgetattr(STDIN_FILENO, &keyboard) == 0) keyboard_before_ = keyboard;
  enter();
}

Screen::~Screen() {
  leave();
  ::sigprocmask(SIG_SETMASK, &signals_before_, nullptr);
}

void Screen::enter() {
  if (std::optional<termios> keyboard = keyboard_before_) {
    keyboard->c_lflag &= ~(ICANON | ECHO);
    ::tcsetattr(STDIN_FILENO, TCSANOW, &*keyboard);
  }
  write_all(STDOUT_FILENO, kEnter);
}

void Screen::leave() {
  write_all(STDOUT_FILENO, kLeave);
  if (keyboard_before_) ::tcsetattr(STDIN_FILENO, TCSAFLUSH, &*keyboard_before_);
}

/// Returns whether to go on.
bool Screen::obey_signal() {
  signalfd_siginfo signal{};
  if (::read(signals_.get(), &signal, sizeof signal) < 0) return false;
  if (signal.ssi_signo != SIGTSTP) return signal.ssi_signo == SIGWINCH;
  leave();
  std::raise(SIGSTOP);
  enter();
  return true;
}

bool Screen::show(const Draw& draw, double seconds) {
  const double end = monotonic_seconds() + seconds;
  while (monotonic_seconds() < end) {
    paint(draw);
    std::array<pollfd, 2> inputs{{{.fd = signals_.get(), .events = POLLIN},
                                  {.fd = keyboard_before_ ? STDIN_FILENO : -1, .events = POLLIN}}};
    ::poll(inputs.data(), inputs.size(),
           1 + static_cast<int>(1000 * std::max(end - monotonic_seconds(), 0.0)));
    if (inputs[0].revents != 0 && !obey_signal()) return false;
    if (char key = 0; inputs[1].revents != 0 && (::read(STDIN_FILENO, &key, 1) != 1 || key == 'q')) {
      return false;
    }
  }
  return true;
}

}  // namespace dtrain::os
