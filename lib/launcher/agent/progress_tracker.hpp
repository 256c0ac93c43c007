#pragma once

#include <functional>
#include <optional>
#include <set>

#include "worker_group.hpp"

namespace dtrain::agent {

/// Passes on what this node's workers tell of their progress: their timings to the coordinator, and a history
/// to the run's record. It has no timer running while they tell nothing.
class ProgressTracker {
 public:
  ProgressTracker(boost::asio::io_context& io, WorkerGroup& worker_group, runs::RunRecorder& recorder,
                  std::function<void(rendezvous::Timings)> send);

  void begin(const rendezvous::Start& start);
  void end();

  void add(Worker& worker, const channel::Figures& figures);
  void add(const Worker& worker, const channel::Progress& progress);
  /// Returns those that have not been named before in this launch.
  std::vector<report::Straggler> update(const rendezvous::Stragglers& news);

  /// Of the running attempt.
  const std::optional<channel::Progress>& progress() const { return progress_; }
  const std::vector<report::Straggler>& stragglers() const { return stragglers_; }
  /// Since the job started.
  double seconds() const;

 private:
  void flush();

  WorkerGroup& worker_group_;
  runs::RunRecorder& recorder_;
  std::function<void(rendezvous::Timings)> send_;
  os::Timer timer_;
  double job_started_ = 0;
  double interval_ = 1;
  rendezvous::Timings timings_;
  std::optional<channel::Progress> progress_;
  int progress_rank_ = 0;
  std::vector<report::Straggler> stragglers_;
  std::set<std::pair<std::string, int>> named_;  ///< Hosts and ranks.
};

}  // namespace dtrain::agent
