// The longer texts that a user asks for.

#include <algorithm>
#include <cctype>
#include <map>
#include <ranges>
#include <set>
#include <unordered_map>

#include <fmt/format.h>

#include "dtrain/common/error.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/os/signal_names.hpp"
#include "dtrain/launcher/report/diagnosis/strings.hpp"
#include "dtrain/launcher/report/diagnosis/traceback.hpp"
#include "dtrain/launcher/report/rendering/text.hpp"
#include "parts.hpp"

namespace dtrain::report {
namespace {

std::string indent(std::string_view text) {
  std::string result;
  for (const std::string_view line : lines_of(text)) {
    result += line.empty() ? "\n" : fmt::format("    {}\n", printable(line));
  }
  return result;
}

/// Thread addresses differ between processes that are at the same place.
std::string without_addresses(std::string_view stack) {
  std::string result;
  for (const std::string_view line : lines_of(stack)) {
    result.append(line.contains("hread 0x") ? "Thread" : line).push_back('\n');
  }
  return result;
}

std::string section(std::string_view title, std::string_view text) {
  return trim(text).empty() ? "" : fmt::format("\n{}\n{}", printable(title), indent(text));
}

std::string ending_of(const Report& report, const Attempt& attempt) {
  if (attempt.diagnosis.root_cause) return headline(*attempt.diagnosis.root_cause, attempt.nodes);
  if (!attempt.note.empty()) return printable(attempt.note);
  if (&attempt != &report.attempts.back()) return "ended";
  return report.from_log ? "no failure" : std::string(name_of(report.outcome));
}

std::string likeness(const Report& report, const Attempt& attempt) {
  const std::optional<Cause>& cause = attempt.diagnosis.root_cause;
  if (!cause) return ending_of(report, attempt);
  return fmt::format("{} {} {}", name_of(cause->kind), cause->ranks.empty() ? -1 : cause->ranks[0],
                     without_numbers(first_line(cause->message).substr(0, 100)));
}

std::string attempts_text(const Report& report) {
  std::string text;
  std::string dropped = dropped_text(report);
  int next = 0;
  for (const Repeat& repeat : fold_attempts(report)) {
    const Attempt& last = repeat.attempts.back();
    if (next > 0 && repeat.attempts[0].attempt > next) text += std::exchange(dropped, {});
    next = last.attempt + 1;
    const double seconds = last.end_seconds.value_or(report.seconds) - repeat.attempts[0].start_seconds;
    text += fmt::format("{:<18} {}{}\n", repeat.label,
                        report.from_log ? "" : fmt::format("{:>6}  ", duration_text(seconds)), repeat.ending);
  }
  return text;
}

std::string cause_text(const Cause& cause, const Attempt& attempt) {
  std::string text = cause.traceback;
  if (!text.contains(cause.message)) text = fmt::format("{}\n{}", cause.message, text);
  std::string evidence;
  for (const std::string& line : cause.evidence) evidence += line + '\n';
  if (cause.traceback.empty() && evidence.empty()) return "";
  return section(title_of(cause, attempt.nodes), fmt::format("{}\n{}", trim(text), evidence));
}

const Attempt& chosen_attempt(const Report& report, std::optional<int> number) {
  if (report.attempts.empty()) throw UsageError("{} started no workers", printable(report.run));
  if (!number) return last_failure(report) ? *last_failure(report) : report.attempts.back();
  const auto found = std::ranges::find(report.attempts, *number - 1, &Attempt::attempt);
  if (found == report.attempts.end() && *number > 0 && *number <= report.attempts.back().attempt) {
    throw UsageError("attempt {} is not in this report. `dtrain inspect` lists those that are", *number);
  }
  if (found == report.attempts.end()) {
    throw UsageError("there is no attempt {}; they count from 1 to {}", *number,
                     report.attempts.back().attempt + 1);
  }
  return *found;
}

std::string rank_text(const Attempt& attempt, const NodeEvidence& node, const RankEvidence& rank) {
  std::string text = fmt::format("rank {}{}{}, attempt {}: {}{}\n", rank.rank,
                                 node.host.empty() ? "" : " on ", printable(node.host), attempt.attempt + 1,
                                 state_text(rank), rank.stop_time ? ", after it was told to stop" : "");
  text += section("Could not start", rank.start_error);
  const bool only_message = rank.exception && rank.exception->traceback.empty();
  text += only_message ? section("Error", rank.exception->message)
                       : section(rank.exception ? "Traceback" : "Stack", stack_of(rank));
  return text + section("Last output on stderr", rank.stderr_tail);
}

}  // namespace

std::string state_text(const RankEvidence& rank) {
  if (rank.exit) {
    return rank.exit->signal != 0 ? "died of " + os::signal_name(rank.exit->signal)
                                  : fmt::format("exited with code {}", rank.exit->code);
  }
  if (rank.exception) return "raised an exception";
  if (std::tolower(rank.process_state) == 't') return "suspended";
  if (rank.process_state == 'D') return "stuck in the kernel";
  if (!rank.sample) return "gave no stack";
  const auto pending = std::ranges::find_if(rank.sample->collectives, &channel::Collective::pending);
  if (pending != rank.sample->collectives.end()) return "waiting in " + printable(pending->name);
  return rank.sample->waiting ? "waiting for other ranks" : "running";
}

std::string stack_of(const RankEvidence& rank) {
  if (rank.exception) return rank.exception->traceback;
  return without_probe(rank.crash_stack.empty() && rank.sample ? rank.sample->stack : rank.crash_stack);
}

std::string dropped_text(const Report& report) {
  if (report.dropped.endings.empty()) return "";
  std::string text = fmt::format("{} in between", counted(report.dropped.count(), "attempt"));
  for (const auto& [ending, count] : report.dropped.endings) {
    text += fmt::format(", {} ended by {}", count, printable_line(ending));
  }
  return text + '\n';
}

std::vector<Repeat> fold_attempts(const Report& report) {
  std::vector<Repeat> repeats;
  for (std::span<const Attempt> rest = report.attempts; !rest.empty();) {
    const std::string first = likeness(report, rest[0]);
    size_t count = 1;
    while (count < rest.size() && rest[count].attempt == rest[count - 1].attempt + 1 &&
           likeness(report, rest[count]) == first) {
      ++count;
    }
    const std::span<const Attempt> alike = rest.first(count);
    const std::string label =
        alike.size() == 1 ? fmt::format("attempt {}", alike[0].attempt + 1)
                          : fmt::format("attempts {}-{}", alike[0].attempt + 1, alike.back().attempt + 1);
    repeats.push_back({alike, label, ending_of(report, alike.back())});
    rest = rest.subspan(alike.size());
  }
  return repeats;
}

std::string details(const Report& report, bool colour) {
  std::string text = overview(report, colour);
  if (report.attempts.size() > 1) text += section("Attempts", attempts_text(report));
  std::string stragglers;
  for (const std::string& line : describe(report.stragglers)) stragglers += line + '\n';
  if (!stragglers.empty()) text += section("Stragglers", stragglers);
  const Attempt* failure = last_failure(report);
  if (!failure) return text;
  text += cause_text(*failure->diagnosis.root_cause, *failure);
  for (const Cause& cause : failure->diagnosis.other_causes) text += cause_text(cause, *failure);
  return text;
}

std::string rank_details(const Report& report, int rank, std::optional<int> attempt) {
  const Attempt& chosen = chosen_attempt(report, attempt);
  for (const NodeEvidence& node : chosen.nodes) {
    const auto found = std::ranges::find(node.ranks, rank, &RankEvidence::rank);
    if (found != node.ranks.end()) return rank_text(chosen, node, *found);
  }
  if (rank < 0 || rank >= chosen.world_size) {
    throw UsageError("there is no rank {}; attempt {} had {} ranks", rank, chosen.attempt + 1,
                     chosen.world_size);
  }
  throw UsageError("the report keeps nothing of rank {} in attempt {}; try: dtrain logs {} --rank {}", rank,
                   chosen.attempt + 1, printable(report.run), rank);
}

std::vector<std::string> describe(const std::vector<Straggler>& stragglers) {
  std::map<std::pair<std::string, std::string>, std::vector<const Straggler*>> alike;
  for (const Straggler& each : stragglers) alike[{each.host, each.where}].push_back(&each);
  std::vector<std::string> lines;
  for (const auto& [key, group] : alike) {
    const auto ranks = group | std::views::transform(&Straggler::rank) | std::ranges::to<std::set>();
    const Straggler& worst = *std::ranges::max(group, {}, &Straggler::slowdown);
    lines.push_back(printable_line(fmt::format(
        "{} on {} slow{} the job by {:.0f}%{}{}{}", name_ranks({ranks.begin(), ranks.end()}), worst.host,
        ranks.size() == 1 ? "s" : "", 100 * (worst.slowdown - 1), worst.where.empty() ? "" : ": ",
        worst.where,
        worst.throttled_by.empty() ? "" : fmt::format(" (its GPU is throttled by {})", worst.throttled_by))));
  }
  return lines;
}

std::string folded_stacks(const Evidence& evidence) {
  struct Fold {
    std::vector<int> ranks;
    std::string text;
  };
  std::vector<Fold> folds;
  std::unordered_map<std::string, size_t> places;
  for (const NodeEvidence& node : evidence.nodes) {
    for (const RankEvidence& rank : node.ranks) {
      const std::string stack = rank.sample && !rank.exit ? without_probe(rank.sample->stack) : "";
      const auto [place, is_new] =
          places.try_emplace(state_text(rank) + without_addresses(stack), folds.size());
      if (is_new) folds.push_back({.text = fmt::format("{}\n{}", state_text(rank), indent(stack))});
      folds[place->second].ranks.push_back(rank.rank);
    }
  }
  // The odd ones out come last, where a terminal shows them.
  std::ranges::stable_sort(folds, std::greater(), [](const Fold& fold) { return fold.ranks.size(); });
  std::string text;
  for (const Fold& fold : folds) {
    text += fmt::format("{}{}: {}", text.empty() ? "" : "\n", name_ranks(fold.ranks), fold.text);
  }
  return text;
}

}  // namespace dtrain::report
