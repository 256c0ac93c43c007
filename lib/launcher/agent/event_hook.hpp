#pragma once

#include <deque>
#include <functional>
#include <list>

#include "shell_command.hpp"

namespace dtrain::agent {

/// Runs the user's --on-event command, with each event on its stdin. Commands start in the order of the
/// events, each once the last has ended or has had a moment. A failure costs only a warning.
class EventHook {
 public:
  EventHook(boost::asio::io_context& io, std::string command, const os::Environment& environment);

  void send(std::string event);
  /// Calls back once all commands have ended, or have had some seconds and are killed.
  void finish(std::function<void()> on_finished);

 private:
  void start_next();

  boost::asio::io_context& io_;
  std::string command_;
  const os::Environment& environment_;
  std::deque<std::string> waiting_;
  std::list<std::optional<ShellCommand>> running_;
  os::Timer turn_timer_;
  os::Timer last_timer_;
  std::function<void()> on_finished_;
  bool has_warned_ = false;
};

}  // namespace dtrain::agent
