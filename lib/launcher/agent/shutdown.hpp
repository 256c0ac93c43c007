#pragma once

#include <functional>
#include <map>
#include <set>

#include "dtrain/launcher/rendezvous/actions.hpp"
#include "worker.hpp"

namespace dtrain::agent {

/// A worker that writes more between two checks is saving something.
inline constexpr uint64_t kSavingBytes = 64 << 10;

/// Ends some workers and all that they started, in a bounded time:
///
/// 1. Each worker's process group gets the signal, and has the shutdown timeout to end. After another rank's
///    failure, one that is writing a checkpoint gets it only once that is written. One that is stuck is
///    killed early, unless it writes.
/// 2. Descendants that are still there get SIGTERM and a moment.
/// 3. Everything gets SIGKILL. What survives even that is named and given up on.
class Shutdown {
 public:
  using Request = rendezvous::StopWorkers;

  Shutdown(boost::asio::io_context& io, const Workers& workers, double timeout,
           std::function<void()> on_done);

  /// May be repeated, to signal the workers that an earlier request halted or left alone.
  void begin(const Request& request);
  void kill();
  /// Call whenever a worker has changed.
  void update();
  bool done() const { return phase_ == Phase::kDone; }

 private:
  enum class Phase { kAsking, kSweeping, kKilling, kDone };

  void send_signal(Worker& worker, const Request& request);
  void check_writers(const Request& request);
  void check_stuck();
  void check_groups();
  void sweep();
  void give_up();
  /// The keepers that still have descendants, and no halted worker.
  std::set<os::Keeper*> keepers_to_clear() const;

  const Workers& workers_;
  double timeout_;
  std::function<void()> on_done_;
  Phase phase_ = Phase::kAsking;
  std::set<const Worker*> signalled_;
  std::map<Worker*, double> writers_;  ///< When each was last seen with a checkpoint open.
  std::map<Worker*, uint64_t> stuck_;  ///< What each had written at the last check.
  int signal_ = 0;
  os::Timer timer_;
  os::Timer group_timer_;
  os::Timer writer_timer_;
  os::Timer stuck_timer_;
};

}  // namespace dtrain::agent
