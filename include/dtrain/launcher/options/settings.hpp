#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "dtrain/launcher/job/settings.hpp"
#include "dtrain/launcher/options/command_line.hpp"

namespace dtrain::options {

struct Python {
  std::string path;
  std::string reason;  ///< Why it was chosen.
};

struct Program {
  enum class Kind { kScript, kModule, kRunPath, kExecutable, kEngine };

  Kind kind = Kind::kScript;
  std::string name;                    ///< As the user gave it.
  std::vector<std::string> words;      ///< The same in its shortest spelling, and its arguments.
  std::string executable;              ///< What is run. Empty if the user's program is not on PATH.
  std::vector<std::string> arguments;  ///< With argv[0], and with macros such as ${local_rank} still in them.

  std::string obstacle;     ///< Why it cannot be run, if that is plain before trying.
  std::string interpreter;  ///< Its Python's path, and why that one.

  bool is_python() const { return kind <= Kind::kRunPath; }
};

enum StreamBit { kStdout = 1, kStderr = 2 };

/// The value of --redirects or --tee.
struct StreamChoice {
  int for_all = 0;
  std::map<int, int> by_local_rank;

  bool includes(int local_rank, StreamBit stream) const;
  bool any() const { return for_all != 0 || !by_local_rank.empty(); }
};

struct Output {
  std::filesystem::path log_dir;
  StreamChoice redirects;
  StreamChoice tee;
  std::string prefix_template;
  std::set<int> shown_ranks;  ///< Empty shows all.
  std::map<StreamBit, std::vector<std::string>> filters;
  std::filesystem::path report_copy;
  bool print_events = false;
};

/// What each worker of this node has to itself.
struct Slot {
  std::string gpu;        ///< Its entry in CUDA_VISIBLE_DEVICES, if GPUs are known to be in use.
  std::vector<int> cpus;  ///< Empty unless it is bound.
};

/// All that `dtrain launch` was asked to do, checked.
struct Settings {
  Program program;
  std::vector<Slot> slots;
  bool virtual_local_rank = false;
  bool plain_process = false;
  bool deepspeed_variables = false;
  std::string role;
  os::Environment environment;  ///< What workers inherit.
  job::Settings job;
  Output output;

  std::string name;
  bool detached = false;
  std::string on_event;

  std::string stop_signal_names;
  std::set<int> stop_signals;
  double shutdown_timeout = 30;
  std::string health_check;
  bool probe = true;
  bool warm_spares = true;
  std::optional<uint16_t> health_port;
  std::optional<uint16_t> metrics_port;

  int workers() const { return static_cast<int>(slots.size()); }
  bool may_restart() const { return job.rules.max_restarts > 0 || job.rules.min_nodes < job.rules.max_nodes; }
};

/// These throw UsageError.
Settings read_settings(const CommandLine& line, os::Environment environment);
/// May add what the engine needs to `environment`.
Program read_program(const CommandLine& line, os::Environment& environment);
job::Settings read_job(const CommandLine& line, const os::Environment& environment);
std::vector<Slot> read_slots(const CommandLine& line, const os::Environment& environment);
std::string read_name(const CommandLine& line);
Output read_output(const CommandLine& line, const os::Environment& environment);

/// PYTHON_EXEC; else the interpreter of the environment that dtrain is installed in; else that of the active
/// environment; else the one on PATH.
Python choose_python(const os::Environment& environment);

}  // namespace dtrain::options
