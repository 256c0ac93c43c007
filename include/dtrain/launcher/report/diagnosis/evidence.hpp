#pragma once

// What was seen of one attempt. Times are seconds since the attempt started on the node that saw them,
// so they order events within a node and say little across nodes.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "dtrain/common/channel.hpp"

namespace dtrain::report {

struct Exit {
  int code = 0;    ///< 0 if a signal ended the process.
  int signal = 0;  ///< 0 if it exited.
  double time = 0;
  uint64_t peak_memory_bytes = 0;

  bool clean() const { return code == 0 && signal == 0; }
};

/// Rates and shares are over the last few seconds. Each is nothing until it is known.
struct RankFigures {
  int64_t steps = 0;  ///< Of its optimizer, in this attempt.
  std::optional<double> steps_per_second;
  std::optional<double> seconds_since_step;
  std::optional<double> wait_share;  ///< Of its time, spent on waiting for other ranks.
  std::optional<double> cpu;         ///< In cores.
  std::optional<uint64_t> memory_bytes;
};

struct RankEvidence {
  int rank = 0;
  int local_rank = 0;
  int pid = 0;
  std::string gpu;    ///< Empty without one.
  bool warm = false;  ///< It was a spare, or an engine worker of the attempt before.

  std::string start_error;   ///< Why the program could not be run at all, with the remedy.
  std::optional<Exit> exit;  ///< Nothing while it runs.
  /// Uncaught, from the channel or an @record file. It may be known before the exit.
  std::optional<channel::Exception> exception;
  double exception_time = 0;
  std::string crash_stack;  ///< Written on a fatal signal.
  double crash_time = 0;    ///< The exit may come much later, while a core file is written.
  std::string stderr_tail;  ///< Whole lines, as written, up to 16 KiB.

  /// The latest one from before dtrain stopped the rank.
  std::optional<channel::WorkerSample> sample;
  char process_state = 0;  ///< When sampled, as in /proc: 'T' is stopped, 'D' stuck in the kernel. Else 0.
  std::optional<channel::Progress> progress;
  RankFigures figures;

  /// When dtrain signalled it to stop. What it did afterwards may be the doing of that signal.
  std::optional<double> stop_time;
  bool killed = false;    ///< dtrain went on to send SIGKILL.
  int passed_signal = 0;  ///< The last that its launcher got and passed on to it, such as SIGUSR1.

  /// A job that keeps its state counts from before this attempt.
  int64_t step() const { return std::max(figures.steps, progress ? progress->step : 0); }
  /// It exited with 0 of its own accord.
  bool succeeded() const { return exit && exit->clean() && !stop_time; }
  /// As under torchrun, the exit status has the last word: a hook may have made an exception a clean end.
  bool failed() const {
    return !succeeded() && (!start_error.empty() || exception || (exit && !exit->clean()));
  }
};

struct GpuFigures {
  int index = 0;  ///< As nvidia-smi has it.
  std::string name;
  std::optional<unsigned> use_percent;
  uint64_t memory_used_bytes = 0;
  uint64_t memory_bytes = 0;
  std::optional<unsigned> celsius;
  std::string throttled_by;         ///< As "heat"; empty at full speed.
  std::string failure;              ///< Why nothing can run on it, as "has fallen off the bus".
  std::vector<std::string> others;  ///< Processes of other jobs, as "python (pid 7) holds 2 GiB".
};

struct HardwareFault {
  std::string text;              ///< As "GPU 1 has fallen off the bus (Xid 79)".
  std::vector<int> local_ranks;  ///< Empty if any of the node's may use that part.
  bool fatal = false;            ///< Otherwise it only explains a failure that nothing else does.
};

struct NodeEvidence {
  std::string host;
  int node_rank = 0;
  std::vector<RankEvidence> ranks;

  std::string lost;     ///< How the node was lost, as "its launcher died". Its ranks' evidence is then old.
  int stop_signal = 0;  ///< The signal that told its launcher to stop; SIGINT also for `dtrain stop`.
  bool after_failure = false;  ///< It was lost or told to stop only once the attempt had failed.
  int store_port = 0;          ///< The MASTER_PORT that its workers were given.
  /// Since the attempt started: in the job's cgroup if it counts them, else on the host.
  uint64_t oom_kills = 0;
  uint64_t memory_limit_bytes = 0;  ///< The cgroup's, or else the host's memory.
  uint64_t shm_size_bytes = 0;
  uint64_t shm_used_bytes = 0;
  std::vector<std::string> kernel_lines;  ///< Xid and OOM-killer lines logged since the attempt started.
  std::string interpreter;                ///< Which Python runs the script, and why that one.
  std::vector<GpuFigures> gpus;
  std::vector<HardwareFault> hardware_faults;  ///< Since the attempt started.
};

struct Evidence {
  std::vector<NodeEvidence> nodes;
  double waited_seconds = 0;  ///< Set when ranks have waited so long that the job counts as hung.
  bool stalled = false;       ///< For that long, no rank has stepped, communicated or printed.
};

struct JobFigures {
  std::optional<double> steps_per_second;    ///< The median rank's.
  std::optional<double> seconds_since_step;  ///< Of any rank.
  uint64_t most_memory_bytes = 0;            ///< Of a worker.
};

JobFigures figures_of(const std::vector<NodeEvidence>& nodes);

void to_json(nlohmann::json& json, const GpuFigures& gpu);
void from_json(const nlohmann::json& json, GpuFigures& gpu);
void to_json(nlohmann::json& json, const NodeEvidence& node);
void from_json(const nlohmann::json& json, NodeEvidence& node);

}  // namespace dtrain::report
