#include "log_layout.hpp"

#include <sys/stat.h>

#include <atomic>

#include "dtrain/launcher/options/substitute.hpp"
#include "dtrain/launcher/os/log.hpp"

namespace dtrain::agent {
namespace {

namespace fs = std::filesystem;
using options::StreamBit;

const char* name_of(StreamBit stream) { return stream == options::kStdout ? "stdout" : "stderr"; }

}  // namespace

LogLayout::LogLayout(boost::asio::io_context& io, const options::Settings& settings, output::Console& console,
                     const runs::RunRecorder& recorder)
    : settings_(settings), console_(console), recorder_(recorder), disk_(io) {
  const options::Output& output = settings.output;
  const bool wants_files = output.redirects.any() || output.tee.any();
  root_is_users_ = wants_files || !output.log_dir.empty();
  if (wants_files && output.log_dir.empty()) {
    const fs::path parent = runs::make_unique_folder(
        os::lookup(settings.environment, "TMPDIR").value_or("/tmp"), "torchelastic_");
    root_ = runs::make_unique_folder(parent, settings.job.rules.job_id + "_");
    log::info("the workers' log files are in {}", root_.native());
  } else if (recorder.run()) {
    root_ = recorder.run()->folder;
  }
  // Called on the disk's thread. A full disk fails every file, and one warning is enough.
  on_write_error_ = [&io, warned = std::make_shared<std::atomic<bool>>()](std::string problem) {
    if (warned->exchange(true)) return;
    os::post(io, [problem = std::move(problem)] { log::warning("{}. The job goes on.", problem); });
  };
}

output::Sink* LogLayout::sink_for(int local_rank, StreamBit stream) {
  const options::Output& output = settings_.output;
  if (!output.shown_ranks.empty() && !output.shown_ranks.contains(local_rank)) return nullptr;
  if (is_filed(local_rank, stream) && !output.tee.includes(local_rank, stream)) return nullptr;
  return stream == options::kStdout ? &console_.out() : &console_.err();
}

bool LogLayout::is_filed(int local_rank, StreamBit stream) const {
  return settings_.output.redirects.includes(local_rank, stream) ||
         settings_.output.tee.includes(local_rank, stream);
}

os::Pipe LogLayout::open_stream(int local_rank, StreamBit stream) {
  const output::Sink* sink = sink_for(local_rank, stream);
  const bool on_terminal = sink != nullptr && sink->is_terminal() && !is_filed(local_rank, stream);
  return on_terminal ? os::open_terminal_like(sink->fd()) : os::open_pipe();
}

fs::path LogLayout::attempt_folder(int attempt) const { return root_ / fmt::format("attempt_{}", attempt); }

fs::path LogLayout::error_file(int local_rank, int attempt) const {
  return root_.empty() ? "" : attempt_folder(attempt) / std::to_string(local_rank) / "error.json";
}

std::optional<fs::path> LogLayout::run_folder() const {
  return recorder_.run() ? std::optional(absolute(recorder_.run()->folder)) : std::nullopt;
}

void LogLayout::keep_late_output(UniqueFd stream) const {
  if (!recorder_.run()) return os::copy_in_background(std::move(stream), "/dev/null", std::nullopt);
  const fs::path file = recorder_.run()->output_folder() / "after-exit.log";
  std::optional<uint64_t> room = recorder_.output_limit();
  std::error_code ignored;
  for (const auto& log : fs::directory_iterator(file.parent_path(), ignored)) {
    if (room && log.path() != file) *room -= std::min<uint64_t>(*room, log.file_size(ignored));
  }
  os::copy_in_background(std::move(stream), file, room);
}

void LogLayout::begin(const rendezvous::Start& start, std::function<void()> on_ready) {
  const fs::path finished = start_ && !root_is_users_ ? attempt_folder(start_->attempt) : "";
  start_ = start;
  if (!root_.empty()) {
    disk_.run([folder = attempt_folder(start_->attempt), workers = settings_.workers()] {
      ::mkdir(folder.c_str(), 0777);
      for (int local = 0; local < workers; ++local) ::mkdir((folder / std::to_string(local)).c_str(), 0777);
    });
    for (const auto& [stream, filters] : settings_.output.filters) {
      if (!filters.empty()) {
        filtered_[stream] =
            requested_file(attempt_folder(start_->attempt) / fmt::format("filtered_{}.log", name_of(stream)));
      }
    }
  }
  lifetime_.renew();
  disk_.then(lifetime_.guard(std::move(on_ready)));
  if (!finished.empty() && !root_.empty()) {
    disk_.run([finished] {
      std::error_code ignored;
      remove_all(finished, ignored);  // The report has what its error files said.
    });
  }
  begin_kept_logs();
}

void LogLayout::begin_kept_logs() {
  if (!recorder_.run()) return;
  std::optional<uint64_t> limit = recorder_.output_limit();
  // In an elastic job this node's workers may come to have other ranks. Such logs get what room is left.
  const uint64_t generation = kept_.size() / settings_.workers() + 1;
  if (limit) {
    *limit /= settings_.workers() * (settings_.job.rules.fixed_ranks ? 1 : generation * (generation + 1));
  }
  for (int local = 0; local < settings_.workers(); ++local) {
    const int rank = start_->assignment.first_rank + local;
    auto& file = kept_[rank];
    if (!file) {
      file = std::make_shared<output::LogFile>(recorder_.run()->rank_log(rank), limit, on_write_error_,
                                               output::LogFile::Times::kKept);
    }
    if (start_->attempt == 0) continue;
    disk_.run([file, number = start_->attempt + 1] {
      file->append(fmt::format("--- dtrain: attempt {} ---\n", number));
    });
  }
}

output::Destinations LogLayout::route(int local_rank, StreamBit stream) {
  const int rank = start_->assignment.first_rank + local_rank;
  output::Destinations route{
      .sink = sink_for(local_rank, stream), .interactive = console_.interactive(), .disk = &disk_};
  if (route.interactive) route.debugger_sink = &console_.out();
  if (kept_.contains(rank)) route.kept = kept_.at(rank);
  if (!is_filed(local_rank, stream)) return route;

  route.exact = requested_file(attempt_folder(start_->attempt) / std::to_string(local_rank) /
                               fmt::format("{}.log", name_of(stream)));
  route.prefix =
      options::substitute(settings_.output.prefix_template, {{"role_name", settings_.role},
                                                             {"local_rank", std::to_string(local_rank)},
                                                             {"rank", std::to_string(rank)},
                                                             {"hostname", start_->assignment.host}});
  route.filtered = filtered_[stream];
  route.filters = settings_.output.filters.at(stream);
  return route;
}

std::shared_ptr<output::LogFile> LogLayout::requested_file(const fs::path& path) {
  auto file = std::make_shared<output::LogFile>(path, std::nullopt, on_write_error_);
  disk_.run([file] { file->append(""); });  // It exists even if nothing is ever written.
  return file;
}

}  // namespace dtrain::agent
