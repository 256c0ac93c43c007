#include "dtrain/launcher/runs/run.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <chrono>
#include <csignal>

#include "dtrain/common/environment.hpp"
#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/json.hpp"
#include "dtrain/common/random_hex.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/common/unique_fd.hpp"
#include "dtrain/launcher/os/host.hpp"
#include "dtrain/launcher/os/processes.hpp"
#include "dtrain/launcher/report/diagnosis/wording.hpp"

namespace dtrain::runs {

DTRAIN_JSON(Origin, name, arguments, working_folder, git_commit)
DTRAIN_JSON(LauncherInfo, run, host, boot, pid_namespace, pid, start_ticks, started_ns, slurm_job, origin)

namespace {

constexpr const char* kLauncherFile = "launcher.json";

std::string new_run_id(std::time_t now) {
  std::tm local{};
  ::localtime_r(&now, &local);
  std::array<char, 32> stamp{};
  std::strftime(stamp.data(), stamp.size(), "%Y%m%d-%H%M%S", &local);
  return fmt::format("{}-{}", stamp.data(), random_hex(4));
}

const LauncherInfo& here() {
  static const LauncherInfo kHere = LauncherInfo::self();
  return kHere;
}

/// The last sign of life of a run whose launcher died.
std::filesystem::file_time_type last_output(const Run& run) {
  auto latest = std::filesystem::file_time_type::min();
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(run.output_folder(), ignored)) {
    latest = std::max(latest, entry.last_write_time(ignored));
  }
  return latest;
}

std::string marker_prefix(report::Outcome outcome) { return fmt::format("ended-{}-", name_of(outcome)); }

/// Completes the report of a run that finished when it could not be written.
void add_outcome(const Run& run, report::Report& report) {
  using report::Outcome;
  report.outcome = Outcome::kStopped;
  report.reason = "its last report could not be written, as on a full disk";
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(run.folder, ignored)) {
    const std::string name = entry.path().filename();
    for (const Outcome outcome : {Outcome::kSucceeded, Outcome::kFailed, Outcome::kStopped}) {
      if (!name.starts_with(marker_prefix(outcome))) continue;
      report.outcome = outcome;
      report.exit_code = parse_number<int>(name.substr(marker_prefix(outcome).size()));
    }
  }
  if (!report.attempts.empty() && !report.attempts.back().end_seconds) {
    report.attempts.back().end_seconds = std::max(report.seconds, report.attempts.back().start_seconds);
  }
}

}  // namespace

LauncherInfo LauncherInfo::self() {
  const auto now = std::chrono::system_clock::now();
  std::error_code ignored;
  return {.run = new_run_id(std::chrono::system_clock::to_time_t(now)),
          .host = os::host_name(),
          .boot = os::boot_id(),
          .pid_namespace = std::filesystem::read_symlink("/proc/self/ns/pid", ignored),
          .pid = ::getpid(),
          .start_ticks = os::find_process(::getpid()).value_or(os::Process{}).start_ticks,
          .started_ns = std::chrono::nanoseconds(now.time_since_epoch()).count(),
          .slurm_job = variable("SLURM_JOB_ID")};
}

std::optional<Run> Run::open(const std::filesystem::path& folder) try {
  return Run{folder, parse_json(read_file(folder / kLauncherFile).value_or("")).get<LauncherInfo>()};
} catch (const nlohmann::json::exception&) {
  return std::nullopt;
}

Run Run::create(const std::filesystem::path& folder, LauncherInfo launcher) {
  Run run{folder, std::move(launcher)};
  if (!UniqueFd(::creat(run.live_marker().c_str(), 0600)) ||
      ::mkdir(run.output_folder().c_str(), 0700) != 0) {
    throw Error("cannot write in {}: {}", folder.native(), error_text());
  }
  write_file_atomically(folder / kLauncherFile, dump_json(nlohmann::json(run.launcher)), 0600);
  return run;
}

std::string Run::title() const {
  return report::printable_line(launcher.origin.name.empty() ? id() : launcher.origin.name);
}

std::filesystem::path Run::rank_log(int rank) const {
  return output_folder() / fmt::format("rank-{}.log", rank);
}

void Run::mark_finished(const report::Report& report, bool report_is_whole) const {
  const auto marker = folder / (marker_prefix(report.outcome) + std::to_string(report.exit_code.value_or(1)));
  if (report_is_whole || ::rename(live_marker().c_str(), marker.c_str()) != 0) {
    ::unlink(live_marker().c_str());
  }
}

bool Run::has_process() const {
  if (launcher.boot != here().boot || launcher.pid_namespace != here().pid_namespace) return false;
  const auto process = os::find_process(launcher.pid);
  return process && process->start_ticks == launcher.start_ticks && process->state != 'Z';
}

Liveness Run::liveness() const {
  if (::access(live_marker().c_str(), F_OK) != 0) return Liveness::kFinished;
  if (launcher.boot != here().boot) {
    return launcher.host == here().host ? Liveness::kAbandoned : Liveness::kElsewhere;
  }
  if (launcher.pid_namespace != here().pid_namespace) return Liveness::kElsewhere;
  return has_process() ? Liveness::kHere : Liveness::kAbandoned;
}

report::Report Run::read_report() const {
  // First, or a run that is just ending could seem so.
  const Liveness state = liveness();
  const bool abandoned = state == Liveness::kAbandoned;
  const auto text = read_file(report_file());
  if (!text) throw Error("cannot read {}: {}", report_file().native(), error_text());
  report::Report report = report::read_report(*text);
  if (report.outcome != report::Outcome::kRunning) return report;
  std::error_code ignored;
  const auto until =
      state >= Liveness::kFinished ? last_output(*this) : std::filesystem::file_time_type::clock::now();
  const auto written = std::min(last_write_time(report_file(), ignored), until);
  if (!ignored) report.seconds += std::chrono::duration<double>(until - written).count();
  if (state == Liveness::kFinished) add_outcome(*this, report);
  if (!abandoned) return report;

  report.outcome = report::Outcome::kFailed;
  report.exit_code = 128 + SIGKILL;
  report.reason = fmt::format("its launcher on {} (pid {}) was killed, or the host went down", launcher.host,
                              launcher.pid);
  if (!report.attempts.empty() && !report.attempts.back().end_seconds) {
    report::Attempt& last = report.attempts.back();
    for (report::NodeEvidence& node : last.nodes) node.lost = "its launcher was killed";
    last.end_seconds = std::max(report.seconds, last.start_seconds);
    report::conclude(last, {.nodes = std::move(last.nodes)});
  }
  return report;
}

}  // namespace dtrain::runs
