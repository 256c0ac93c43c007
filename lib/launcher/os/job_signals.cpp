#include "dtrain/launcher/os/job_signals.hpp"

#include <csignal>

#include "dtrain/launcher/os/terminal.hpp"

namespace dtrain::os {
namespace {

/// `timeout` and other wrappers deliver one signal twice, which must not count as the second that kills.
/// The wait also lets a sender that signals every process get to the keeper, which then does not repeat it.
constexpr double kEchoSeconds = 0.01;

std::set<int> with_passed_signals(std::set<int> signals) {
  signals.insert({SIGUSR1, SIGUSR2, SIGWINCH, SIGTSTP, SIGHUP});
  return signals;
}

}  // namespace

JobSignals::JobSignals(boost::asio::io_context& io, std::set<int> stop_signals, Handlers handlers)
    : io_(io),
      stop_signals_(std::move(stop_signals)),
      handlers_(std::move(handlers)),
      terminals_(count_terminals()),
      echo_timer_(io),
      signals_(io, with_passed_signals(stop_signals_), [this](int signal) { receive(signal); }) {}

void JobSignals::receive(int signal) {
  if (signal == SIGHUP && count_terminals() < terminals_) return;
  if (!stop_signals_.contains(signal)) {
    if (signal == SIGWINCH) return handlers_.on_resize();
    if (signal != SIGTSTP) {
      Timer& timer = pass_timers_.try_emplace(signal, io_).first->second;
      if (!timer.pending()) timer.set(kEchoSeconds, [this, signal] { handlers_.on_pass(signal); });
      return;
    }
    handlers_.on_pass(SIGSTOP);
    suspend_self();
    handlers_.on_pass(SIGCONT);
  } else if (first_stop_ == 0) {
    first_stop_ = signal;
    echo_timer_.set(kEchoSeconds, [this] { handlers_.on_stop(first_stop_); });
  } else if (!echo_timer_.pending()) {
    handlers_.on_stop(signal);
  } else if (signal != first_stop_) {
    echo_timer_.cancel();
    handlers_.on_stop(first_stop_);
    handlers_.on_stop(signal);
  }
}

}  // namespace dtrain::os
