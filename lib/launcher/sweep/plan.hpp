#pragma once

#include <filesystem>

#include "dtrain/launcher/options/attachment.hpp"
#include "dtrain/launcher/options/command_line.hpp"
#include "scheduler.hpp"
#include "slots.hpp"

namespace dtrain::sweep {

/// What a sweep's command line asks for, checked.
class Plan {
 public:
  /// Throws UsageError.
  Plan(const options::CommandLine& line, const os::Environment& environment);

  const Space& space() const { return space_; }
  const std::vector<Point>& points() const { return points_; }
  const Goal& goal() const { return goal_; }
  int workers() const { return workers_; }
  std::optional<int> slots() const { return slots_; }
  bool prints_json() const { return prints_json_; }

  /// The same for the same command line and program, whatever its --trials and --slots.
  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path folder_of(size_t trial) const;

  options::attachment::LaunchRequest launch_request(size_t trial, const TrialSlot& slot) const;
  /// For a shell.
  std::string command_to_repeat(size_t trial) const;

 private:
  std::filesystem::path choose_folder(const options::CommandLine& line) const;
  std::vector<std::string> program_at(size_t trial, const std::filesystem::path& folder) const;

  options::CommandLine given_;   ///< The flags of `launch`, as the user gave them.
  options::CommandLine launch_;  ///< The same in dtrain's terms, with `variables_`.
  os::Environment variables_;
  bool sets_threads_;
  bool is_engine_ = false;
  Space space_;
  std::vector<Point> points_;
  Goal goal_;
  int workers_ = 1;
  std::optional<int> slots_;
  bool prints_json_;
  std::filesystem::path folder_;
};

}  // namespace dtrain::sweep
