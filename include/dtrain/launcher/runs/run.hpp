#pragma once

// The record of runs. Each has a folder in the state folder, or a link there to one under --log-dir:
//
//   report.json        rewritten as the job goes
//   launcher.json      which process made the run, and its Origin
//   live               exists until that process has finished
//   ended-OUTCOME-CODE in its place, if the last report could not be written
//   control            its socket
//   output/rank-N.log  what rank N wrote, and in times-of-rank-N.log when

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "dtrain/launcher/report/diagnosis/report.hpp"
#include "dtrain/launcher/runs/origin.hpp"

namespace dtrain::runs {

struct LauncherInfo {
  std::string run;
  std::string host;
  std::string boot;  ///< Tells one start of the host from the next.
  std::string pid_namespace;
  int pid = 0;
  uint64_t start_ticks = 0;
  int64_t started_ns = 0;  ///< Since 1970.
  std::string slurm_job;
  Origin origin;

  /// This process, under a new run id.
  static LauncherInfo self();
};

enum class Liveness {
  kHere,       ///< Its launcher runs on this host.
  kElsewhere,  ///< It has not finished, and its launcher is out of sight.
  kFinished,
  kAbandoned,  ///< Its launcher died before it could finish.
};

struct Run {
  std::filesystem::path folder;
  LauncherInfo launcher;

  /// Nothing if the folder holds no run.
  static std::optional<Run> open(const std::filesystem::path& folder);
  /// Makes the files of a new run in an existing folder. Throws Error.
  static Run create(const std::filesystem::path& folder, LauncherInfo launcher);

  const std::string& id() const { return launcher.run; }
  /// Its name, or else its id, safe to print.
  std::string title() const;
  std::filesystem::path report_file() const { return folder / "report.json"; }
  std::filesystem::path live_marker() const { return folder / "live"; }
  std::filesystem::path control_socket() const { return folder / "control"; }
  std::filesystem::path output_folder() const { return folder / "output"; }
  std::filesystem::path rank_log(int rank) const;

  /// Needs no space on the disk. Without `report_is_whole`, the outcome is kept in a file's name.
  void mark_finished(const report::Report& report, bool report_is_whole) const;
  /// Whether its launcher is a process here. That outlives the run while it waits for --on-event.
  bool has_process() const;
  Liveness liveness() const;
  bool is_live() const { return liveness() <= Liveness::kElsewhere; }
  /// Throws Error. An abandoned run's report says so, rather than "running".
  report::Report read_report() const;
};

}  // namespace dtrain::runs
