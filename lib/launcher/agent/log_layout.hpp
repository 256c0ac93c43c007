#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>

#include "dtrain/launcher/options/settings.hpp"
#include "dtrain/launcher/os/terminal.hpp"
#include "dtrain/launcher/output/stream.hpp"
#include "dtrain/launcher/rendezvous/messages.hpp"
#include "dtrain/launcher/runs/run_recorder.hpp"

namespace dtrain::agent {

/// Decides where each worker's output goes. Files that the user asked for follow torchrun's layout,
/// `attempt_N/LOCAL_RANK/stdout.log`, under --log-dir or else in a folder of their own that is never pruned.
class LogLayout {
 public:
  /// Throws Error if the user's files have nowhere to go.
  LogLayout(boost::asio::io_context& io, const options::Settings& settings, output::Console& console,
            const runs::RunRecorder& recorder);

  /// A pseudo-terminal if the stream goes straight to a terminal, and otherwise a pipe.
  os::Pipe open_stream(int local_rank, options::StreamBit stream);

  /// Makes the attempt's folders, and then calls back. The calls below are about that attempt.
  void begin(const rendezvous::Start& start, std::function<void()> on_ready);
  output::Destinations route(int local_rank, options::StreamBit stream);
  /// Empty if the run has no files.
  std::filesystem::path error_file(int local_rank, int attempt) const;
  std::optional<std::filesystem::path> run_folder() const;
  /// Keeps, within the run's limit, what a successful job's leftovers write after the launcher has gone.
  void keep_late_output(UniqueFd stream) const;

  os::Background& disk() { return disk_; }

 private:
  output::Sink* sink_for(int local_rank, options::StreamBit stream);
  bool is_filed(int local_rank, options::StreamBit stream) const;
  std::filesystem::path attempt_folder(int attempt) const;
  std::shared_ptr<output::LogFile> requested_file(const std::filesystem::path& path);
  void begin_kept_logs();

  const options::Settings& settings_;
  output::Console& console_;
  const runs::RunRecorder& recorder_;
  std::filesystem::path root_;
  bool root_is_users_ = false;
  std::optional<rendezvous::Start> start_;
  std::map<int, std::shared_ptr<output::LogFile>> kept_;  ///< By global rank.
  std::map<options::StreamBit, std::shared_ptr<output::LogFile>> filtered_;
  std::function<void(std::string)> on_write_error_;
  os::Lifetime lifetime_;
  os::Background disk_;
};

}  // namespace dtrain::agent
