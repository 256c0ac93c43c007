#include "dtrain/launcher/output/console.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>

#include "dtrain/common/files.hpp"
#include "dtrain/launcher/os/log.hpp"

namespace dtrain::output {
namespace {

bool lead_to_same_place(int first, int second) {
  struct stat one{};
  struct stat other{};
  return ::fstat(first, &one) == 0 && ::fstat(second, &other) == 0 && one.st_dev == other.st_dev &&
         one.st_ino == other.st_ino;
}

}  // namespace

Sink::Sink(boost::asio::io_context& io, int fd) : fd_(fd), is_terminal_(::isatty(fd) != 0), writer_(io) {}

void Sink::write(const void* author, std::string text) {
  if (text.empty()) return;
  const bool continues = open_author_ == author;
  // On a terminal, several ranks' progress bars take turns on one line rather than scroll.
  const bool takes_turn =
      is_terminal_ && open_line_redraws_ && text.starts_with('\r') && !text.starts_with("\r\n");
  if (open_author_ != nullptr && !continues) text.insert(0, takes_turn ? "\r\x1b[K" : "\n");

  const size_t last_line = text.rfind('\n') + 1;
  open_author_ = last_line == text.size() ? nullptr : author;
  open_line_redraws_ =
      text.find('\r', last_line) != std::string::npos || (continues && last_line == 0 && open_line_redraws_);

  const size_t size = text.size();
  writer_.run([fd = fd_, text = std::move(text)] { write_all(fd, text); }, size);
}

void Sink::retire(const void* author) {
  if (open_author_ == author) open_author_ = this;
}

Console::Console(boost::asio::io_context& io) : err_(io, STDERR_FILENO) {
  if (!lead_to_same_place(STDOUT_FILENO, STDERR_FILENO)) out_.emplace(io, STDOUT_FILENO);
  interactive_ = out().is_terminal() || err_.is_terminal() || ::isatty(STDIN_FILENO) != 0;
  log::redirect([this](std::string line) { err_.write(this, std::move(line)); });
}

Console::~Console() { log::redirect({}); }

void Console::when_flushed(std::function<void()> callback) {
  out().writer().then([this, callback = std::move(callback)] { err_.writer().then(callback); });
}

}  // namespace dtrain::output
