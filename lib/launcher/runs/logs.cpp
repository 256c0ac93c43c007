#include <fcntl.h>

#include <chrono>
#include <map>
#include <ranges>
#include <set>
#include <thread>

#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/output/log_file.hpp"
#include "dtrain/launcher/runs/views.hpp"

namespace dtrain::runs {
namespace {

/// Following polls, because inotify does not see another host's writes to a shared home.
constexpr std::chrono::milliseconds kFollowInterval(100);
constexpr size_t kBlockBytes = 1 << 20;

/// The segment numbers of each rank's log.
std::map<int, std::set<uint64_t>> segments_of(const Run& run) {
  std::map<int, std::set<uint64_t>> ranks;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(run.output_folder(), ignored)) {
    const std::string name = entry.path().filename();
    const auto parts = split(name, '.');
    const auto rank = name.starts_with("rank-") ? parse_number<int>(parts[0].substr(5)) : std::nullopt;
    if (rank) ranks[*rank].insert(parse_number<uint64_t>(parts.back()).value_or(0));
  }
  return ranks;
}

/// Prints one rank's log, and remembers how far it got.
class LogPrinter {
 public:
  LogPrinter(std::filesystem::path log, std::string prefix)
      : log_(std::move(log)), prefix_(std::move(prefix)) {}

  void catch_up(const std::set<uint64_t>& segments) {
    print_rest();
    for (auto segment = segments.lower_bound(next_segment_); segment != segments.end(); ++segment) {
      file_.reset(::open(output::segment_path(log_, *segment).c_str(), O_RDONLY | O_CLOEXEC));
      if (!file_) continue;
      if (*segment != next_segment_) {
        print("--- dtrain: output was cut here; --log-dir keeps all of it ---\n");
      }
      next_segment_ = *segment + 1;
      print_rest();
    }
  }

 private:
  void print_rest() {
    for (std::string block; file_ && !(block = read_all(file_.get(), kBlockBytes).value_or("")).empty();) {
      print(block);
    }
  }

  void print(std::string_view text) {
    std::string shown;
    while (!text.empty()) {
      const std::string_view line = text.substr(0, std::min(text.find('\n'), text.size() - 1) + 1);
      shown.append(std::exchange(at_line_start_, line.ends_with('\n')) ? prefix_ : "").append(line);
      text.remove_prefix(line.size());
    }
    if (!write_all(STDOUT_FILENO, shown)) throw Error("cannot write the log: {}", error_text());
  }

  std::filesystem::path log_;
  std::string prefix_;
  UniqueFd file_;
  uint64_t next_segment_ = 0;
  bool at_line_start_ = true;
};

}  // namespace

void print_logs(const std::vector<Run>& runs, std::optional<int> rank, bool follow) {
  std::map<std::filesystem::path, LogPrinter> printers;
  for (bool live = true; live;) {
    live = follow && std::ranges::any_of(runs, &Run::is_live);
    for (const Run& run : std::views::reverse(runs)) {
      for (const auto& [found, segments] : segments_of(run)) {
        if (rank && found != *rank) continue;
        const auto log = run.rank_log(found);
        printers.try_emplace(log, log, rank ? "" : fmt::format("[rank {}] ", found))
            .first->second.catch_up(segments);
      }
    }
    if (live) std::this_thread::sleep_for(kFollowInterval);
  }
  if (printers.empty() && rank) {
    throw Error("run {} has no output of rank {}: it wrote none, or ran on another node.", runs.front().id(),
                *rank);
  }
}

}  // namespace dtrain::runs
