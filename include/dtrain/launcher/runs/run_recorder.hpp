#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "dtrain/launcher/os/background.hpp"
#include "dtrain/launcher/os/timer.hpp"
#include "dtrain/launcher/runs/registry.hpp"
#include "dtrain/launcher/runs/series_writer.hpp"

namespace dtrain::runs {

/// Keeps the report of the run that this process is making, and its copies on disk.
/// A disk that fails costs a warning and the record, never the job.
class RunRecorder {
 public:
  struct Options {
    std::string command;
    std::string job_id;
    std::filesystem::path log_dir;  ///< Empty for the state folder; /dev/null for no files at all.
    std::filesystem::path copy;     ///< Where the user wants the report too.
    Origin origin;
  };

  /// Throws UsageError if a place that the user named cannot be written.
  RunRecorder(boost::asio::io_context& io, Options options);

  /// Nothing if the run has no folder.
  const std::optional<Run>& run() const { return run_; }
  const report::Report& report() const { return report_; }
  /// How much output the run may keep; nothing under --log-dir, which is never cut.
  std::optional<uint64_t> output_limit() const;

  void set_max_restarts(int restarts) { report_.max_restarts = restarts; }
  /// Adds an attempt, or replaces the one with its number.
  void record(report::Attempt attempt);
  /// `seconds` are since the job started.
  void record(double seconds, const channel::Progress& progress);
  void record_speed(double seconds, double steps_per_second, uint64_t memory_bytes);
  /// With all that there are now.
  void record(double seconds, const std::vector<report::Straggler>& stragglers);
  /// The attempt with this number, if it has ended.
  const report::Attempt* concluded(int attempt) const;

  void conclude(report::Outcome outcome, int exit_code, std::string reason);
  /// With the report of a launcher that ran the job on this one's behalf.
  void conclude_as(report::Report theirs);
  /// Writes the last report and marks the run as finished.
  void close(std::function<void()> on_closed);

 private:
  void open_folder();
  void record(const report::LossPoint& point);
  void save_soon();
  void save();
  void write();
  void tidy(bool weigh);

  Options options_;
  Limits limits_;
  double started_;
  std::optional<std::filesystem::path> registry_;
  std::optional<Run> run_;
  report::Report report_;
  int64_t loss_spacing_ = 1;
  SeriesWriter rate_writer_;
  SeriesWriter memory_writer_;
  std::map<std::string, SeriesWriter> number_writers_;
  bool writing_ = false;
  /// Whether the latest report reached the run's folder. Only the disk's thread uses it.
  std::shared_ptr<bool> written_ = std::make_shared<bool>();
  bool stale_ = false;
  bool warned_ = false;
  os::Timer save_timer_;
  os::Timer prune_timer_;
  os::Background disk_;
};

/// Creates a folder for its owner alone, named `prefix` and eight random characters. Throws Error.
std::filesystem::path make_unique_folder(const std::filesystem::path& parent, std::string prefix);

}  // namespace dtrain::runs
