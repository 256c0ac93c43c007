#include "dtrain/engine/logs/console.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "dtrain/common/environment.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/phrases.hpp"

namespace dtrain::engine {
namespace {

constexpr std::chrono::milliseconds kRedrawInterval{100};
constexpr std::string_view kClearLine = "\r\x1b[K";

bool on_terminal() { return ::isatty(STDOUT_FILENO) != 0 && variable("TERM") != "dumb"; }

int terminal_width() {
  winsize size{};
  return ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Console::Console(int64_t total_steps, int64_t total_epochs)
    : total_steps_(total_steps), total_epochs_(total_epochs), terminal_(on_terminal()) {}

Console::~Console() {
  if (bar_shown_) write_all(STDOUT_FILENO, "\n");
}

void Console::say(const std::string& line) {
  write_all(STDOUT_FILENO, fmt::format("{}{}\n", std::exchange(bar_shown_, false) ? kClearLine : "", line));
}

void Console::show_step(const Row& row, int64_t samples, bool logged) {
  ++steps_;
  samples_ += samples;
  if (terminal_) {
    if (!bar_shown_ || Clock::now() - drawn_ >= kRedrawInterval) draw_bar(row);
  } else if (logged) {
    say(fmt::format("epoch {}/{}  step {}/{}  {}", row.epoch + 1, total_epochs_, row.step, total_steps_,
                    figures(row)));
  }
}

void Console::show_evaluation(const Row& row, bool with_step) {
  const std::string step = with_step ? fmt::format("  step {}/{}", row.step, total_steps_) : "";
  say(fmt::format("epoch {}/{}{}  eval {}", row.epoch + 1, total_epochs_, step, row.eval->describe()));
}

std::string Console::figures(const Row& row) const {
  const double seconds = std::chrono::duration<double>(Clock::now() - started_).count();
  const double left = seconds / static_cast<double>(steps_) * static_cast<double>(total_steps_ - row.step);
  return fmt::format("loss {:.4f}  {:.0f} samples/s  {} left", row.loss,
                     static_cast<double>(samples_) / seconds, duration_text(left));
}

void Console::draw_bar(const Row& row) {
  constexpr int kLongestBar = 30;
  const int width = terminal_width() - 1;  // A full line would wrap, and could not be redrawn.
  const std::string text = fmt::format("{}/{}  {}", row.step, total_steps_, figures(row));
  const int length = std::clamp(width - static_cast<int>(text.size()) - 3, 0, kLongestBar);
  const std::string done(length * row.step / total_steps_, '=');
  const std::string line =
      length > 0 ? fmt::format("[{:<{}}] {}", done, length, text) : text.substr(0, width);
  write_all(STDOUT_FILENO, fmt::format("{}{}", kClearLine, line));
  bar_shown_ = true;
  drawn_ = Clock::now();
}

}  // namespace dtrain::engine
