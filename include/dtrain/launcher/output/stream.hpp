#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "dtrain/launcher/os/watched_fd.hpp"
#include "dtrain/launcher/output/console.hpp"
#include "dtrain/launcher/output/log_file.hpp"

namespace dtrain::output {

/// Where a stream's bytes go. Any part may be empty.
struct Destinations {
  Sink* sink = nullptr;
  Sink* debugger_sink = nullptr;  ///< Becomes the sink, if there is none, at a debugger's prompt.
  std::string prefix;             ///< For each line on the sink and in `filtered`.
  bool interactive = false;       ///< Show an unfinished line after a quiet moment.

  os::Background* disk = nullptr;     ///< Writes the files below.
  std::shared_ptr<LogFile> exact;     ///< Every byte, as the user asked.
  std::shared_ptr<LogFile> kept;      ///< The run's own record, with redraws thinned.
  std::shared_ptr<LogFile> filtered;  ///< The lines that hold any of `filters`.
  std::vector<std::string> filters;

  /// May take text out before the sink sees it. It gets whole lines, unless they are very long or late.
  std::function<void(std::string&)> intercept;
};

/// Reads a child's stdout or stderr. When a destination falls behind, it stops reading, so the child waits
/// as it would without dtrain, and nothing is lost or piles up.
class Stream {
 public:
  /// Reads nothing until it has destinations.
  Stream(boost::asio::io_context& io, UniqueFd source);
  ~Stream();

  void set_destinations(Destinations destinations);

  /// Takes all that the child has written so far, however far behind the destinations are.
  void drain();
  /// Drains, passes on an unfinished line, and returns the source if somebody can still write to it.
  UniqueFd finish();

  /// The last whole lines, up to 16 KiB, since the destinations were set.
  std::string tail() const;
  uint64_t bytes_read() const { return bytes_read_; }
  void match_window_size();

 private:
  void read_later();
  bool read_once();
  void store(const std::shared_ptr<const std::string>& bytes);
  void remember(std::string_view bytes);
  void reveal_debugger();
  void assemble(std::string_view bytes);
  void show(std::string text);
  void filter(std::string_view lines);
  void flush();

  os::WatchedFd source_;
  Destinations destinations_;
  bool reading_ = false;
  std::string unfinished_;
  std::string tail_;
  uint64_t bytes_read_ = 0;
  std::shared_ptr<RedrawThinner> thinner_ = std::make_shared<RedrawThinner>();
  os::Timer quiet_timer_;
  os::Lifetime lifetime_;
};

}  // namespace dtrain::output
