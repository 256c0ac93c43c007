#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "dtrain/common/unique_fd.hpp"
#include "dtrain/engine/train/supervisor.hpp"
#include "step_meter.hpp"

namespace dtrain::engine {

/// All that reaches the worker from outside, and all that it tells: the launcher's channel, and signals.
/// Without a launcher, it prints errors and sends nothing. The main thread makes one, for good.
class LauncherChannel : public Supervisor {
 public:
  LauncherChannel();

  bool connected() const { return static_cast<bool>(socket_); }

  Watch& watch() override { return watch_; }
  bool stop_requested() const override { return stop_signal() != 0; }
  /// By SIGUSR1.
  bool take_save_request() override;
  std::unique_ptr<StateClient> open_state_client(int rank, bool regroup) override;
  void begin_training(bool on_gpu) override;
  void enter(const char* phase) override { meter_.enter(phase); }
  void report_progress(const channel::Progress& progress) override;
  void report_scores(const channel::Scores& scores) override { send(scores); }

  /// From now on SIGTERM and SIGINT only set stop_signal().
  void announce(bool regroups);
  static int stop_signal();

  void report_failure(const channel::Exception& exception);
  void report_exit();
  /// The launcher then speaks to whatever else in this process has connected.
  void close();

  /// Both end by setting the new attempt's environment. False if a stop signal or the launcher's end came.
  bool wait_as_spare();
  bool wait_for_next_attempt();

 private:
  void send(const channel::Up& message);
  void listen();
  void obey(const channel::Down& message);
  bool wait_until(const std::function<bool()>& condition);
  bool wait_for_start();

  UniqueFd socket_;
  std::thread listener_;  ///< Only close() ends it, so this object is never destroyed.
  Watch watch_;
  StepMeter meter_{watch_};
  std::atomic<bool> halted_ = false;
  std::atomic<bool> abandoned_ = false;
  std::atomic<bool> training_ = false;
  std::optional<Watch::Clock::time_point> reported_;  ///< The latest progress of this attempt.

  std::mutex sending_;
  std::mutex mutex_;
  std::optional<channel::Start> start_;
  bool closed_ = false;
};

}  // namespace dtrain::engine
