#pragma once

#include <functional>
#include <optional>
#include <string>

#include "dtrain/launcher/os/background.hpp"

namespace dtrain::output {

/// The launcher's stdout or stderr. Many authors write to it, and no line holds the text of two.
/// Writes never block, and one that fails is dropped: a closed console must not end the training.
class Sink {
 public:
  Sink(boost::asio::io_context& io, int fd);

  /// `text` may leave its last line open, for the same author to go on with.
  void write(const void* author, std::string text);
  bool line_is_open_for(const void* author) const { return open_author_ == author; }
  /// The author will write no more, and its address may come to mean another.
  void retire(const void* author);

  int fd() const { return fd_; }
  bool is_terminal() const { return is_terminal_; }
  os::Background& writer() { return writer_; }

 private:
  int fd_;
  bool is_terminal_;
  const void* open_author_ = nullptr;
  bool open_line_redraws_ = false;
  os::Background writer_;
};

/// Both sinks. While it exists, dtrain's own messages go through it too.
class Console {
 public:
  explicit Console(boost::asio::io_context& io);
  ~Console();

  Sink& out() { return out_ ? *out_ : err_; }
  Sink& err() { return err_; }

  /// Whether a person may be waiting for a prompt.
  bool interactive() const { return interactive_; }

  /// Calls back once all that was written has left.
  void when_flushed(std::function<void()> callback);

 private:
  Sink err_;
  std::optional<Sink> out_;  ///< Nothing when both lead to the same place, which keeps their order.
  bool interactive_;
};

}  // namespace dtrain::output
