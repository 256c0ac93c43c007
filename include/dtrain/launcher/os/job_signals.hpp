#pragma once

#include <functional>
#include <map>
#include <set>

#include "dtrain/launcher/os/signals.hpp"

namespace dtrain::os {

/// What the signals that reach a launcher mean for its job.
class JobSignals {
 public:
  struct Handlers {
    std::function<void(int)> on_stop;
    /// For the workers alone: SIGUSR1 and SIGUSR2, and SIGSTOP and SIGCONT around a Ctrl-Z.
    std::function<void(int)> on_pass;
    std::function<void()> on_resize;
  };

  /// A SIGHUP that comes from a closed terminal stops nothing.
  JobSignals(boost::asio::io_context& io, std::set<int> stop_signals, Handlers handlers);

 private:
  void receive(int signal);

  boost::asio::io_context& io_;
  std::set<int> stop_signals_;
  Handlers handlers_;
  int terminals_;
  int first_stop_ = 0;
  Timer echo_timer_;
  std::map<int, Timer> pass_timers_;
  Signals signals_;
};

}  // namespace dtrain::os
