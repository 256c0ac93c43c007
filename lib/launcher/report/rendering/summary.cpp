// The screens that dtrain prints by itself: the last summary, and the notice of a long wait.

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/report/diagnosis/strings.hpp"
#include "dtrain/launcher/report/diagnosis/traceback.hpp"
#include "dtrain/launcher/report/rendering/text.hpp"
#include "parts.hpp"

namespace dtrain::report {
namespace {

constexpr size_t kLongestShownLine = 240;
constexpr size_t kLongestListOfWaits = 720;
constexpr size_t kMessageLines = 3;
constexpr size_t kFrames = 4;
constexpr size_t kEvidenceLines = 4;
constexpr size_t kOtherCausesShown = 3;

constexpr std::string_view kBold = "\x1b[1m";
constexpr std::string_view kRed = "\x1b[1;31m";
constexpr std::string_view kDim = "\x1b[2m";

/// Two columns: a label, and text that may come from workers.
class Screen {
 public:
  explicit Screen(bool colour) : colour_(colour) {}

  void heading(std::string_view text) { text_ += fmt::format("{}\n\n", styled(printable(text), kBold)); }

  void row(std::string_view label, std::string_view text, std::string_view style = "",
           size_t longest = kLongestShownLine) {
    if (text.empty()) return;
    text_ +=
        fmt::format("  {:<12} {}\n", label, styled(shortened(printable(first_line(text)), longest), style));
  }

  std::string take() {
    if (text_.ends_with("\n\n")) text_.pop_back();
    return std::move(text_);
  }

 private:
  std::string styled(std::string_view text, std::string_view style) const {
    return colour_ && !style.empty() ? fmt::format("{}{}\x1b[0m", style, text) : std::string(text);
  }

  bool colour_;
  std::string text_;
};

/// Of a long message, the start and the last line, which is where a DataLoader puts the original error.
void add_message(Screen& screen, std::string_view message, size_t longest) {
  std::vector<std::string_view> lines = lines_of(message);
  std::erase_if(lines, [](std::string_view line) {
    return trim(line).empty() || line.starts_with("  ") || line.ends_with(kTracebackHeader) ||
           line.starts_with("frame #") || line.starts_with("Exception raised from");
  });
  if (lines.size() > kMessageLines) lines.erase(lines.begin() + kMessageLines - 1, lines.end() - 1);
  for (const std::string_view line : lines) screen.row("", line, kRed, longest);
}

/// A job file's mistakes are printed nowhere else, and the user has to mend them all.
void add_mistakes(Screen& screen, std::string_view message) {
  for (const std::string_view line : lines_of(message)) screen.row("", line, kRed, line.size() * 4);
}

void add_frames(Screen& screen, const Cause& cause, size_t count) {
  if (cause.traceback == cause.message) return;
  for (const std::string& frame : relevant_frames(cause.traceback, count)) screen.row("", "  " + frame);
}

/// The facts, and then the last output unless a stack or the message says more.
void add_evidence(Screen& screen, const Cause& cause) {
  std::vector<std::string_view> facts;
  std::vector<std::string_view> output;
  const std::string shown = cause.ranks.empty() ? "" : fmt::format("rank {} is at ", cause.ranks[0]);
  for (const std::string& line : cause.evidence) {
    if (!shown.empty() && !cause.traceback.empty() && line.starts_with(shown)) continue;
    if (!line.starts_with(kOutputPrefix)) {
      if (facts.size() < kEvidenceLines) facts.emplace_back(line);
    } else if (cause.traceback.empty() && !cause.message.contains(trim(after(line, kOutputPrefix)))) {
      output.emplace_back(line);
    }
  }
  facts.insert(facts.end(), output.end() - std::min(output.size(), kEvidenceLines - facts.size()),
               output.end());
  for (const std::string_view line : facts) screen.row("", line, kDim);
}

void add_failure(Screen& screen, const Report& report, const Attempt& attempt) {
  const Diagnosis& diagnosis = attempt.diagnosis;
  const Cause& cause = *diagnosis.root_cause;
  screen.row("Root cause", title_of(cause, attempt.nodes), kBold);
  if (cause.permanent) {
    add_mistakes(screen, cause.message);
  } else {
    const bool lists_waits = cause.kind == Kind::kHang || cause.kind == Kind::kCollectiveMismatch;
    add_message(screen, cause.message, lists_waits ? kLongestListOfWaits : kLongestShownLine);
  }
  add_frames(screen, cause, kFrames);
  add_evidence(screen, cause);
  const std::vector<Cause>& others = diagnosis.other_causes;
  for (size_t index = 0; index < std::min(others.size(), kOtherCausesShown); ++index) {
    screen.row("Also", headline(others[index], attempt.nodes));
    add_frames(screen, others[index], 1);
  }
  if (others.size() > kOtherCausesShown) {
    screen.row("Also", fmt::format("{} more", others.size() - kOtherCausesShown));
  }
  screen.row("Then", effects_text(report, diagnosis));
  screen.row("Hint", cause.hint);
}

void add_wait(Screen& screen, const Cause& cause) {
  screen.row("Waiting", cause.kind == Kind::kException ? headline(cause, {}) : cause.message, "",
             kLongestListOfWaits);
  const bool where = !cause.traceback.empty() && !cause.ranks.empty() && cause.kind != Kind::kException;
  if (where) screen.row("Where", fmt::format("rank {} is at", cause.ranks[0]));
  add_frames(screen, cause, kFrames);
  add_evidence(screen, cause);
  if (cause.kind != Kind::kUnknown) screen.row("Hint", cause.hint);
}

/// A later attempt often fails only on what the first failure left behind.
void add_first_failure(Screen& screen, const Report& report, const Attempt& last) {
  const Attempt& first = *std::ranges::find_if(
      report.attempts, [](const Attempt& attempt) { return attempt.diagnosis.root_cause.has_value(); });
  if (without_numbers(first.diagnosis.root_cause->message) ==
      without_numbers(last.diagnosis.root_cause->message)) {
    return;
  }
  screen.row("Earlier", fmt::format("in attempt {}, {}", first.attempt + 1,
                                    headline(*first.diagnosis.root_cause, first.nodes)));
}

}  // namespace

const Attempt* last_failure(const Report& report) {
  const Attempt* last = nullptr;
  for (const Attempt& attempt : report.attempts) {
    if (attempt.diagnosis.root_cause) last = &attempt;
  }
  return last;
}

std::string outcome_text(const Report& report) {
  if (report.from_log) {
    if (report.outcome == Outcome::kFailed) return fmt::format("{} shows a failed job", report.run);
    if (report.outcome == Outcome::kStopped) {
      return fmt::format("{} shows a job that was stopped", report.run);
    }
    return fmt::format("{} shows no failure{}", report.run,
                       last_failure(report) ? " in its last attempt" : "");
  }
  std::string_view verb = name_of(report.outcome);
  if (report.outcome == Outcome::kRunning) verb = "had not ended";
  std::string text = fmt::format("job {} after {}", verb, duration_text(report.seconds));
  const auto attempts = report.attempts.empty() ? 0 : report.attempts.back().attempt + 1;
  if (attempts > 1 || (attempts == 1 && report.max_restarts > 0)) {
    // Nodes that join start attempts without spending restarts.
    const bool resized =
        std::ranges::any_of(report.attempts, [](const Attempt& each) { return !each.note.empty(); });
    text += resized || attempts > report.max_restarts + 1
                ? fmt::format(" (attempt {})", attempts)
                : fmt::format(" (attempt {} of {})", attempts, report.max_restarts + 1);
  }
  return text;
}

std::string effects_text(const Report& report, const Diagnosis& diagnosis) {
  std::vector<std::string> parts;
  if (!diagnosis.victims.empty() && diagnosis.root_cause && !diagnosis.root_cause->ranks.empty()) {
    const Cause& cause = *diagnosis.root_cause;
    const std::string_view it = cause.ranks.size() == 1 ? "it" : "them";
    const bool waited = cause.kind == Kind::kHang || cause.kind == Kind::kCollectiveMismatch ||
                        cause.kind == Kind::kEarlyExit || cause.kind == Kind::kStartFailed;
    parts.push_back(waited ? fmt::format("{} waited for {} in vain", name_ranks(diagnosis.victims), it)
                           : fmt::format("{} lost {} connection to {}", name_ranks(diagnosis.victims),
                                         diagnosis.victims.size() == 1 ? "its" : "their", it));
  }
  if (!diagnosis.stopped.empty()) {
    parts.push_back(fmt::format("{} stopped {}", report.from_log ? "the launcher" : "dtrain",
                                name_ranks(diagnosis.stopped)));
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

namespace {

Screen summary_screen(const Report& report, bool colour) {
  Screen screen(colour);
  screen.heading("dtrain: " + outcome_text(report));
  screen.row("Reason", report.reason, kBold, 4 * kLongestShownLine);  // Its remedy comes last.
  const Attempt* failure = last_failure(report);
  if (failure && (failure == &report.attempts.back() || report.outcome == Outcome::kFailed)) {
    add_failure(screen, report, *failure);
  }
  if (failure && failure == &report.attempts.back()) add_first_failure(screen, report, *failure);
  if (!report.attempts.empty() && report.attempts.back().waiting) {
    add_wait(screen, *report.attempts.back().waiting);
  }
  return screen;
}

}  // namespace

std::string overview(const Report& report, bool colour) {
  Screen screen = summary_screen(report, colour);
  if (!report.from_log) screen.row("Run", fmt::format("{} {}", report.run, report.command));
  return screen.take();
}

std::string summary(const Report& report, bool colour) {
  Screen screen = summary_screen(report, colour);
  if (!report.run.empty()) screen.row("More", "dtrain inspect " + report.run);
  return screen.take();
}

std::string waiting_notice(double seconds, bool stalled, const std::optional<Cause>& cause) {
  Screen screen(/*colour=*/false);
  screen.heading(fmt::format("{} for {}; the job goes on",
                             stalled ? "all ranks have stood still" : "ranks have been waiting",
                             duration_text(seconds)));
  if (cause) add_wait(screen, *cause);
  screen.row("More", fmt::format("dtrain status --stacks; --{}-timeout SECONDS would end such a wait",
                                 stalled ? "stall" : "hang"));
  return screen.take();
}

std::string swallowed_notice(const Attempt& attempt) {
  return fmt::format("every rank exited with 0, but {}, and other ranks then lost it",
                     headline(attempt.diagnosis.swallowed.value(), attempt.nodes));
}

}  // namespace dtrain::report
