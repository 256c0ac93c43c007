#include "markers.hpp"

#include <algorithm>
#include <array>
#include <initializer_list>

#include "../patterns.hpp"
#include "../strings.hpp"
#include "untangler.hpp"

namespace dtrain::report {
namespace {

using enum Marker;

/// More than this is a dump, or a piece of an error message that was too long to read at once.
constexpr size_t kLongestOrdinaryLine = 8192;

struct Row {
  Marker marker;
  std::string_view pattern;
};

constexpr auto kRows = std::to_array<Row>({
    {kNone, "Traceback (most recent call last):\\n"},  // Quoted in JSON or a repr.
    {kEntryTraceback, "traceback : Traceback"},
    {kTraceback, kAnyHeader},
    {kHarmlessTraceback, "Exception ignored "},
    {kHarmlessTraceback, "Exception in thread "},
    {kHarmlessTraceback, "--- Logging error ---"},
    {kSyntaxError, "SyntaxError: "},
    {kSyntaxError, "IndentationError: "},
    {kCrash, "Fatal Python error: "},
    {kCrash, "Fatal signal"},
    {kRemark, "  what():  "},
    {kSignalled, "Sending process # closing signal"},
    {kKilled, "Unable to shutdown process #"},
    {kFailed, "failed (exitcode: #) local_rank: "},
    {kEntryHost, "host      : "},
    {kEntryRank, "rank      : #"},
    {kEntryExit, "exitcode  : #"},
    {kLauncherSignalled, "death signal, shutting down workers"},
    {kRankOfNextTraceback, "-- Process # terminated with the following error"},
    {kRankOfNextTraceback, "[Rank #* Error Snippet]"},
    {kSpawnedExit, "ProcessExitedException: process # terminated with"},
    {kRayError, "RayTaskError(*pid=#"},
    {kRankOfProcess, "pid=*) world_rank=#"},
    {kRankOfProcess, "Setting up process group for: *[rank=#"},
    {kNodeFailure, " CANCELLED AT * DUE TO NODE FAILURE"},
    {kCancelled, "ON * CANCELLED AT "},
    {kOomKill, "Detected * oom_kill event"},
    {kOomKill, "Detected * oom-kill event"},
    {kTasksEnded, "srun: error: *: task"},
    {kOwnStop, "dtrain: *; stopping the workers"},
    {kOwnRestart, "dtrain: starting attempt #"},
    {kOwnSummary, "dtrain: job * after "},
});

static_assert(std::ranges::all_of(kRows, PatternSet::searchable, &Row::pattern));

}  // namespace

Marked marker_of(std::string_view line) {
  static const PatternSet patterns(kRows);
  const auto found = patterns.find(line);
  if (!found) return {};
  constexpr int64_t kLargest = 9'999'999;
  return {kRows[found->index].marker,
          static_cast<int>(std::clamp(found->number.value_or(0), -kLargest, kLargest))};
}

uint64_t progress_in(std::string_view line) {
  using Words = std::initializer_list<std::string_view>;
  const auto has = [&](Words words) {
    return std::ranges::any_of(words, [&](auto word) { return contains(line, word); });
  };
  const auto opens = [&](Words words) {
    return std::ranges::any_of(words, [&](auto word) { return line.starts_with(word); });
  };
  if (line.size() > kLongestOrdinaryLine) return 0;
  if (has({"it/s", "s/it"})) return kProgressLine;
  const bool cpp_log = line.size() > 2 && opens({"[E", "[W", "[I", "[F", "E", "W"}) &&
                       (is_digit(line[1]) || is_digit(line[2]));
  if (line.empty() || cpp_log ||
      opens({"  ", "\t", "frame #", "srun:", "slurmstepd", "wandb:", "dtrain:", "---", "===", "***"}) ||
      has({"Warning", "WARNING", "NCCL", "Exception raised from", "torch.distributed",
           "Setting OMP_NUM_THREADS"})) {
    return 0;
  }
  if (has({"done", "Done", "inished", "omplete"})) return 2 * kProgressLine;
  return has({"step", "Step", "poch", "loss", "Loss", "iter"}) ? kProgressLine : 1;
}

}  // namespace dtrain::report
