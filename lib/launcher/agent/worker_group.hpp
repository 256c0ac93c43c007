#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <optional>

#include "dtrain/launcher/health/gpu_monitor.hpp"
#include "dtrain/launcher/job/route.hpp"
#include "dtrain/launcher/state/server.hpp"
#include "host_evidence.hpp"
#include "shutdown.hpp"
#include "spares.hpp"

namespace dtrain::agent {

/// This node's workers, from one attempt to the next.
class WorkerGroup {
 public:
  struct Handlers {
    std::function<void()> on_change;  ///< Several changes in one turn of the loop make one call.
    std::function<void(Worker&, const channel::Up&)> on_message;
  };

  WorkerGroup(boost::asio::io_context& io, const options::Settings& settings, LogLayout& layout,
              Handlers handlers);

  /// Starts a worker in each slot: a halted survivor, else a spare, else a new process.
  void start(const rendezvous::Rules& rules, const rendezvous::Start& start, const job::Route& route);
  void stop(const Shutdown::Request& request);
  void kill();
  /// While they are suspended, nothing but an order to stop lets them run.
  void suspend(bool suspended);
  /// For a signal that the launcher got on the workers' behalf.
  void pass_signal(int signal);
  void match_window_size();
  /// The answers come as messages.
  void request_profiles(const channel::ProfileRequest& request);

  /// Asks the workers where they are. `on_sampled` finds the answers in evidence().
  void sample(bool keep, std::function<void()> on_sampled);

  /// Ends the spares and any halted workers. After a success, what the workers left running is named and
  /// let go instead of being killed. Kept state is in its folder by the time of `on_gone`.
  void dismiss(bool succeeded, std::function<void()> on_gone);

  rendezvous::WorkerPhase phase() const;
  bool stopping() const { return shutdown_.has_value(); }
  bool suspended() const { return suspended_; }
  bool all_started() const { return !workers_.empty() && std::ranges::all_of(workers_, &Worker::started); }
  bool any_failed() const;
  /// What the workers have printed, and all that they have written anywhere.
  uint64_t output_bytes() const;
  uint64_t written_bytes() const;
  /// `in_full` adds what only a failure's diagnosis needs.
  report::NodeEvidence evidence(bool in_full);
  /// Nothing on a host without NVML.
  std::optional<health::GpuMonitor>& gpus() { return gpus_; }

 private:
  struct Sampling {
    bool keep = false;
    std::function<void()> on_sampled;
  };

  /// `variables` are the attempt's, by local rank. `next` are a restart's, or none if no attempt can follow.
  void spawn(const std::vector<os::Environment>& variables, std::vector<os::Environment> next);
  void watch_gpus();
  void schedule_update();
  void begin_sampling();
  void finish_sampling();
  void release_leftovers();

  boost::asio::io_context& io_;
  const options::Settings& settings_;
  LogLayout& layout_;
  Handlers handlers_;
  state::Server state_;
  os::Environment environment_;
  Spares spares_;

  rendezvous::Assignment assignment_;
  int store_port_ = 0;
  bool awaiting_folders_ = false;
  bool suspended_ = false;
  std::string start_error_;  ///< The launcher itself ran out of something.
  Workers workers_;
  Workers dismissed_;  ///< Spares that are being killed.
  std::optional<HostEvidence> host_;
  std::optional<health::GpuMonitor> gpus_;
  std::vector<report::HardwareFault> hardware_faults_;  ///< Those that came while workers were running.
  std::optional<Shutdown> shutdown_;

  std::deque<Sampling> samplings_;
  os::Timer sample_timer_;
  os::Timer leftover_timer_;
  std::function<void()> on_gone_;
  bool update_scheduled_ = false;
};

}  // namespace dtrain::agent
