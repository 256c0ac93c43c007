#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "dtrain/launcher/os/host.hpp"
#include "dtrain/launcher/os/processes.hpp"
#include "dtrain/launcher/os/watched_fd.hpp"

namespace dtrain::os {

/// A program to start in a session of its own.
struct Launch {
  std::string program;                 ///< A path; PATH is not searched.
  std::vector<std::string> arguments;  ///< With argv[0].
  Environment environment;
  UniqueFd input;  ///< Each of the three is inherited if it is left empty.
  UniqueFd output;
  UniqueFd errors;
  std::vector<int> cpus;  ///< Empty inherits the affinity.
};

/// A program with no input, whose stdout and stderr both go to `output`.
std::vector<Launch> launch_into(UniqueFd output, std::string program, std::vector<std::string> arguments,
                                const Environment& environment);

struct ChildEvent {
  enum class Type {
    kStarted,
    kStartFailed,
    kExited,
    kGroupGone,  ///< After either of the two above: nothing is left in the child's process group.
    kAllGone,    ///< The last event: no descendant is left.
  };
  Type type = Type::kStarted;
  size_t child = 0;  ///< Its index among the launches.
  pid_t pid = 0;
  int error = 0;   ///< errno, for kStartFailed.
  int status = 0;  ///< As from waitpid, for kExited.
  uint64_t peak_memory_bytes = 0;
};

/// Starts programs under a small process of their own, which adopts all that they orphan.
///
/// When this object is destroyed, or the launcher dies in any way, the keeper kills every descendant.
/// If the keeper itself is killed, the launcher does.
class Keeper {
 public:
  /// `on_event` must not destroy the keeper.
  Keeper(boost::asio::io_context& io, std::vector<Launch> launches, std::function<void(ChildEvent)> on_event);

  /// Signals a child's process group. Neither this nor the next two repeat a signal that Slurm or systemd has
  /// just sent to every process.
  void signal(size_t child, int signal);
  /// Signals one descendant.
  void signal_process(pid_t process, int signal);
  /// Signals the descendants that have left the children's process groups.
  void signal_strays(int signal);
  /// Kills every descendant, and goes on until none is left.
  void kill_all();
  /// Lets whatever still runs outlive the launcher.
  void release();

  /// The descendants that have not ended.
  std::vector<Process> remaining() const;
  bool all_gone() const { return all_gone_; }
  pid_t pid() const { return pid_; }

 private:
  UniqueFd start(std::span<const Launch> launches);
  void receive();
  void take_over();
  void deliver(const ChildEvent& event);

  pid_t pid_ = 0;
  uint64_t start_ticks_ = 0;
  std::vector<ChildEvent::Type> latest_;  ///< For each child.
  bool all_gone_ = false;
  std::function<void(ChildEvent)> on_event_;
  WatchedFd socket_;
};

}  // namespace dtrain::os
