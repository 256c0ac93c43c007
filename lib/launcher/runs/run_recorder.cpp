#include "dtrain/launcher/runs/run_recorder.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "dtrain/common/clock.hpp"
#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/random_hex.hpp"
#include "dtrain/launcher/os/host.hpp"
#include "dtrain/launcher/os/log.hpp"

namespace dtrain::runs {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMostLossPoints = 1000;
constexpr size_t kMostNumbers = 100;
constexpr size_t kMostStragglers = 256;
/// Figures reach the disk after a hundredth of the run's age, within these bounds.
constexpr double kShortestSaveSeconds = 2;
constexpr double kLongestSaveSeconds = 60;
/// Weighing every run takes milliseconds, which only a run this long or this large has to spare.
constexpr double kPruneAfterSeconds = 5;
constexpr uint64_t kPruneAfterBytes = 256 << 10;

bool holds_much(const fs::path& folder) {
  uint64_t total = 0;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder, error)) total += entry.file_size(error);
  return total > kPruneAfterBytes;
}

}  // namespace

fs::path make_unique_folder(const fs::path& parent, std::string prefix) {
  std::ranges::replace(prefix, '/', '_');
  std::error_code error;
  create_directories(parent, error);
  const fs::path folder = absolute(parent) / (prefix + random_hex(8));
  if (error || ::mkdir(folder.c_str(), 0700) != 0) {
    throw Error("cannot create a folder in {}: {}", parent.native(), error ? error.message() : error_text());
  }
  return folder;
}

RunRecorder::RunRecorder(boost::asio::io_context& io, Options options)
    : options_(std::move(options)),
      limits_(Limits::from_environment()),
      started_(monotonic_seconds()),
      report_{.command = options_.command, .started = std::time(nullptr)},
      save_timer_(io),
      prune_timer_(io),
      disk_(io) {
  if (!options_.copy.empty()) {
    const fs::path folder = absolute(options_.copy).parent_path();
    std::error_code ignored;
    create_directories(folder, ignored);
    if (::access(folder.c_str(), W_OK) != 0 || is_directory(options_.copy, ignored)) {
      throw UsageError("--report {}: cannot write a file there. Name another.", options_.copy.native());
    }
  }
  try {
    open_folder();
  } catch (const Error& error) {
    if (!options_.log_dir.empty()) throw UsageError("--log-dir: {}. Name another.", error.what());
    log::warning("this run is not recorded: {}", error.what());
  }
  save();
  prune_timer_.set(kPruneAfterSeconds, [this] { tidy(/*weigh=*/true); });
}

void RunRecorder::open_folder() {
  LauncherInfo launcher = LauncherInfo::self();
  launcher.origin = options_.origin;
  report_.run = launcher.run;
  if (options_.log_dir == "/dev/null") return;
  registry_ = state_folder("runs");
  if (!options_.log_dir.empty()) {
    run_ = Run::create(make_unique_folder(options_.log_dir, options_.job_id + "_"), launcher);
    if (registry_) std::ignore = ::symlink(run_->folder.c_str(), (*registry_ / launcher.run).c_str());
    return;
  }
  if (!registry_) {
    throw Error("neither the home folder nor $TMPDIR can be written. Set XDG_STATE_HOME or --log-dir.");
  }
  while (::mkdir((*registry_ / launcher.run).c_str(), 0700) != 0) {
    if (errno != EEXIST) throw Error("cannot write in {}: {}", registry_->native(), error_text());
    launcher.run = LauncherInfo::self().run;
  }
  report_.run = launcher.run;
  run_ = Run::create(*registry_ / launcher.run, launcher);
}

std::optional<uint64_t> RunRecorder::output_limit() const {
  return options_.log_dir.empty() ? std::optional(limits_.output_bytes_per_run) : std::nullopt;
}

void RunRecorder::record(report::Attempt attempt) {
  auto& attempts = report_.attempts;
  const auto place = std::ranges::lower_bound(attempts, attempt.attempt, {}, &report::Attempt::attempt);
  if (place != attempts.end() && place->attempt == attempt.attempt) {
    *place = std::move(attempt);
  } else {
    attempts.insert(place, std::move(attempt));
    abridge(report_);
    drop_middle_attempts(report_);
  }
  save();
}

void RunRecorder::record(const report::LossPoint& point) {
  auto& losses = report_.losses;
  // Those steps are being redone.
  while (!losses.empty() && losses.back().step >= point.step) losses.pop_back();
  if (!losses.empty() && point.step - losses.back().step < loss_spacing_) return;
  losses.push_back(point);
  if (losses.size() > kMostLossPoints) {
    size_t index = 0;
    std::erase_if(losses, [&](const auto&) { return index++ % 2 == 1; });
    loss_spacing_ = (losses.back().step - losses.front().step) / static_cast<int64_t>(losses.size());
  }
}

void RunRecorder::record(double seconds, const channel::Progress& progress) {
  if (progress.loss) record(report::LossPoint{progress.step, *progress.loss});
  for (const auto& [name, value] : progress.numbers()) {
    if (report_.numbers.size() == kMostNumbers && !report_.numbers.contains(name)) continue;
    report_.numbers[name] = value;
    if (value) number_writers_[name].add(report_.history.logged[name], seconds, *value);
  }
  save_soon();
}

void RunRecorder::record_speed(double seconds, double steps_per_second, uint64_t memory_bytes) {
  rate_writer_.add(report_.history.steps_per_second, seconds, steps_per_second);
  memory_writer_.add(report_.history.memory_bytes, seconds, static_cast<double>(memory_bytes));
  save_soon();
}

void RunRecorder::record(double seconds, const std::vector<report::Straggler>& stragglers) {
  std::vector<report::Straggler> fresh = stragglers;
  for (report::Straggler& known : report_.stragglers) {
    if (known.end_seconds) continue;
    const auto same = [&](const report::Straggler& each) { return each.rank == known.rank; };
    if (std::erase_if(fresh, same) == 0) known.end_seconds = seconds;
  }
  for (report::Straggler& each : fresh) {
    if (report_.stragglers.size() == kMostStragglers) report_.stragglers.erase(report_.stragglers.begin());
    each.start_seconds = seconds;
    report_.stragglers.push_back(std::move(each));
  }
  save();
}

void RunRecorder::save_soon() {
  if (save_timer_.pending() || report_.exit_code) return;
  const double seconds = (monotonic_seconds() - started_) / 100;
  save_timer_.set(std::clamp(seconds, kShortestSaveSeconds, kLongestSaveSeconds), [this] { save(); });
}

const report::Attempt* RunRecorder::concluded(int attempt) const {
  const auto found = std::ranges::lower_bound(report_.attempts, attempt, {}, &report::Attempt::attempt);
  return found != report_.attempts.end() && found->attempt == attempt && found->end_seconds ? &*found
                                                                                            : nullptr;
}

void RunRecorder::conclude(report::Outcome outcome, int exit_code, std::string reason) {
  report_.outcome = outcome;
  report_.exit_code = exit_code;
  report_.reason = std::move(reason);
  stale_ = false;
  save_timer_.cancel();
  write();
}

void RunRecorder::conclude_as(report::Report theirs) {
  theirs.run = report_.run;
  theirs.command = report_.command;
  theirs.started = report_.started;
  report_ = std::move(theirs);
  conclude(report_.outcome, report_.exit_code.value_or(1), report_.reason);
}

void RunRecorder::close(std::function<void()> on_closed) {
  prune_timer_.cancel();
  if (run_) {
    disk_.run([run = *run_,
               report = report::Report{.outcome = report_.outcome, .exit_code = report_.exit_code},
               whole = written_] {
      ::unlink(run.control_socket().c_str());
      run.mark_finished(report, *whole);
    });
    tidy(/*weigh=*/false);
  }
  disk_.then(std::move(on_closed));
}

void RunRecorder::save() {
  stale_ = writing_;
  if (!writing_) write();
}

void RunRecorder::write() {
  report_.seconds = monotonic_seconds() - started_;
  if (!report_.attempts.empty()) {  // A node that joined late has seen less of the job than there was.
    const report::Attempt& last = report_.attempts.back();
    report_.seconds = std::max(report_.seconds, last.end_seconds.value_or(last.start_seconds));
  }
  writing_ = true;
  const auto write_copies = [report = report_, own = run_ ? run_->report_file() : "", copy = options_.copy,
                             whole = written_] {
    const std::string text = write_report(report);
    std::string problem;
    *whole = true;
    for (const auto& [path, mode] : {std::pair(own, 0600), std::pair(copy, 0666)}) {
      try {
        if (!path.empty()) write_file_atomically(path, text, mode);
      } catch (const Error& error) {
        problem = error.what();
        if (path == own) *whole = false;
      }
    }
    return problem;
  };
  disk_.ask(write_copies, [this](const std::string& problem) {
    if (!problem.empty() && !std::exchange(warned_, true)) log::warning("{}. The job goes on.", problem);
    writing_ = false;
    if (stale_) save();
  });
}

void RunRecorder::tidy(bool weigh) {
  if (!registry_ || !run_) return;
  disk_.run([folder = *registry_, limits = limits_, run = *run_, weigh] {
    prune(folder, limits, run.id(), weigh || holds_much(run.output_folder()));
  });
}

}  // namespace dtrain::runs
