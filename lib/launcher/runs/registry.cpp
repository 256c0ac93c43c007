#include "dtrain/launcher/runs/registry.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <set>

#include "dtrain/common/environment.hpp"
#include "dtrain/common/error.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/os/host.hpp"

namespace dtrain::runs {
namespace {

namespace fs = std::filesystem;

std::optional<fs::path> absolute_path_in(const char* name) {
  const std::string value = variable(name);
  return value.starts_with('/') ? std::optional<fs::path>(value) : std::nullopt;
}

/// Anyone can make a folder in /tmp under the name that we would use.
bool is_ours_alone(const fs::path& folder) {
  struct stat status{};
  return ::lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == ::geteuid() &&
         (status.st_mode & (S_IRWXG | S_IRWXO)) == 0;
}

std::optional<fs::path> home_state() {
  if (const auto state = absolute_path_in("XDG_STATE_HOME")) return *state / "dtrain";
  if (const auto home = absolute_path_in("HOME")) return *home / ".local/state/dtrain";
  return std::nullopt;
}

fs::path temporary_state() {
  return absolute_path_in("TMPDIR").value_or("/tmp") / fmt::format("dtrain-{}", ::geteuid());
}

bool make_writable(const fs::path& folder) {
  ::mkdir(folder.c_str(), 0700);
  return ::access(folder.c_str(), W_OK) == 0;
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    entries.push_back(entry->path());
  }
  return entries;
}

std::vector<Run> runs_in(const std::vector<fs::path>& folders) {
  std::vector<Run> runs;
  for (const fs::path& folder : folders) {
    for (const fs::path& entry : entries_of(folder)) {
      if (auto run = Run::open(entry)) runs.push_back(std::move(*run));
    }
  }
  std::ranges::sort(runs, std::greater(), [](const Run& run) { return run.launcher.started_ns; });
  return runs;
}

/// Under Slurm, each node of a job has a run. Other runs on the newest one's host are of earlier steps.
std::vector<Run> runs_named(const std::string& name, const std::vector<Run>& all) {
  std::vector<Run> found;
  std::set<std::string> hosts;
  for (const Run& run : all) {
    const LauncherInfo& own = run.launcher;
    if (own.origin.name != name) continue;
    const bool belongs =
        found.empty() || (!own.slurm_job.empty() && own.slurm_job == found.front().launcher.slurm_job);
    if (belongs && hosts.insert(own.host).second) found.push_back(run);
  }
  return found;
}

uint64_t size_of(const fs::path& entry) {
  std::error_code ignored;
  const fs::file_status status = symlink_status(entry, ignored);
  if (is_regular_file(status)) {
    const uint64_t size = file_size(entry, ignored);
    return ignored ? 0 : size;
  }
  uint64_t total = 0;
  for (const fs::path& inner : is_directory(status) ? entries_of(entry) : std::vector<fs::path>()) {
    total += size_of(inner);
  }
  return total;
}

uint64_t megabytes(const char* name, uint64_t otherwise) {
  const std::string text = variable(name);
  const auto number = text.empty() ? otherwise : parse_number<uint32_t>(text).value_or(0);
  if (number == 0) throw UsageError("{}={}: give a whole number of MiB, 1 or more", name, text);
  return number << 20;
}

}  // namespace

std::optional<fs::path> state_folder(const std::string& name) {
  if (const auto home = home_state()) {
    if (::access((*home / name).c_str(), W_OK) == 0) return *home / name;
    std::error_code ignored;
    create_directories(home->parent_path(), ignored);
    if (make_writable(*home) && make_writable(*home / name)) return *home / name;
  }
  const fs::path temporary = temporary_state();
  if (make_writable(temporary) && is_ours_alone(temporary) && make_writable(temporary / name)) {
    return temporary / name;
  }
  return std::nullopt;
}

std::vector<Run> list_runs() {
  std::vector<fs::path> folders;
  const auto home = home_state();
  if (home) folders.push_back(*home / "runs");
  const bool displaced =
      !home || (::access(home->c_str(), W_OK) != 0 && state_folder("runs") != *home / "runs");
  if (displaced && is_ours_alone(temporary_state())) folders.push_back(temporary_state() / "runs");
  return runs_in(folders);
}

std::vector<Run> find_runs(const std::string& name) {
  if (!name.empty()) {
    if (auto run = Run::open(name)) return {std::move(*run)};
    if (auto inside = runs_in({name}); !inside.empty()) return {std::move(inside.front())};
  }
  const std::vector<Run> all = list_runs();
  if (all.empty()) {
    throw Error("no run is recorded yet. Start one with `dtrain launch`, or name a run's folder.");
  }
  if (name.empty()) return {all.front()};

  std::vector<Run> found = runs_named(name, all);
  if (!found.empty()) return found;
  std::ranges::copy_if(all, std::back_inserter(found),
                       [&](const Run& run) { return run.launcher.slurm_job == name; });
  if (!found.empty()) return found;
  std::ranges::copy_if(all, std::back_inserter(found),
                       [&](const Run& run) { return run.id().starts_with(name); });
  if (found.empty()) {
    throw Error("there is no run, folder or file named '{}'. `dtrain runs` lists the runs.", name);
  }
  if (found.size() > 1) {
    throw Error("'{}' is the start of {} runs' ids. Give more of it.", name, found.size());
  }
  return found;
}

std::vector<Run> find_live_runs(const std::string& name) {
  std::vector<Run> runs = list_runs();
  if (!name.empty()) {  // A live run has its name, even if a later one had it too.
    std::erase_if(runs, [&](const Run& run) { return run.launcher.origin.name != name; });
    if (runs.empty()) runs = find_runs(name);
  }
  std::erase_if(runs, [](const Run& run) { return !run.is_live(); });
  if (runs.empty()) {
    throw name.empty() ? Error("no job is running. `dtrain inspect` shows the last one.")
                       : Error("run {0} has ended. `dtrain inspect {0}` shows how.", name);
  }
  const Run newest = runs.front();
  std::erase_if(runs, [](const Run& run) { return run.liveness() != Liveness::kHere; });
  if (runs.empty()) {
    throw Error("run {} is on {}, or in a container. Give this command there.", newest.id(),
                newest.launcher.host);
  }
  return runs;
}

Limits Limits::from_environment() {
  return {.output_bytes_per_run = megabytes("DTRAIN_RUN_OUTPUT_MB", 128),
          .total_bytes = megabytes("DTRAIN_STATE_MB", 1024)};
}

void prune(const fs::path& folder, const Limits& limits, const std::string& spared, bool weigh) {
  constexpr size_t kSlack = 20;  // So that most launches only count.
  const std::vector<fs::path> entries = entries_of(folder);
  if (!weigh && entries.size() <= limits.runs + kSlack) return;

  std::error_code ignored;
  for (const fs::path& entry : entries) {
    if (is_symlink(entry, ignored) && !exists(entry, ignored) && !ignored) remove(entry, ignored);
  }
  uint64_t total = 0;
  size_t records = 0;
  size_t links = 0;  // Counted apart, or a sweep's trials would push the user's records out.
  for (const Run& run : runs_in({folder})) {
    total += size_of(run.folder);
    const bool over = is_symlink(run.folder, ignored) ? ++links > limits.runs
                                                      : ++records > limits.runs || total > limits.total_bytes;
    if (over && run.id() != spared && !run.is_live()) remove_all(run.folder, ignored);
  }
}

}  // namespace dtrain::runs
