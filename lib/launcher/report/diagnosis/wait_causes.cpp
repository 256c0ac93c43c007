#include "wait_causes.hpp"

#include <algorithm>
#include <functional>
#include <ranges>

#include <fmt/format.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/report/diagnosis/strings.hpp"
#include "dtrain/launcher/report/diagnosis/traceback.hpp"
#include "dtrain/launcher/report/diagnosis/wording.hpp"

namespace dtrain::report {
namespace {

constexpr size_t kLongestQuote = 300;

}  // namespace

std::vector<int> numbers_of(const Ranks& ranks) {
  std::vector<int> numbers;
  for (const Finding* finding : ranks) numbers.push_back(finding->number());
  std::ranges::sort(numbers);
  return numbers;
}

std::string names_of(const Ranks& ranks) { return name_ranks(numbers_of(ranks)); }

std::string call_text(const Collective& collective) {
  const std::string name = plain_name(collective);
  const bool same_inputs = name.starts_with("allreduce") || name.starts_with("reduce") ||
                           name.starts_with("allgather") || name == "broadcast";
  if (!same_inputs || collective.inputs.empty()) return collective.name;
  return fmt::format("{} of {}", collective.name, collective.inputs);
}

std::string position_text(const Collective& collective) {
  if (collective.group == "0") return fmt::format("collective {}", collective.sequence);
  return fmt::format("collective {} of group {}{}", collective.sequence,
                     collective.label.empty() ? collective.group : collective.label,
                     collective.members.empty() ? "" : fmt::format(" ({})", name_ranks(collective.members)));
}

std::string wait_text(const Finding& finding) {
  if (const Collective* collective = awaited_by(finding)) {
    return fmt::format(" in {} ({})", collective->name, position_text(*collective));
  }
  const std::optional<int> peer = peer_of(finding);
  return peer ? fmt::format(" on a message with rank {}", *peer) : "";
}

std::vector<std::pair<std::string, Ranks>> by_size(const Sides& sides) {
  std::vector<std::pair<std::string, Ranks>> sorted(sides.begin(), sides.end());
  std::ranges::stable_sort(sorted, std::greater(), [](const auto& side) { return side.second.size(); });
  return sorted;
}

std::string sides_text(const Sides& sides, std::string_view verb) {
  std::vector<std::string> parts;
  for (const auto& [what, ranks] : by_size(sides)) {
    parts.push_back(fmt::format("{} {}{}", names_of(ranks), verb, what));
  }
  return some_of(parts, kSidesShown, "; ");
}

std::string_view place_of(const Finding& finding) {
  if (finding.role == Role::kVictim && !finding.failure->traceback.empty()) return finding.failure->traceback;
  return finding.rank->sample ? finding.rank->sample->stack : finding.rank->crash_stack;
}

std::string line_text(std::string_view stack) {
  const std::vector<std::string> frames = relevant_frames(stack, 1);
  return frames.empty() ? "" : " at " + frames[0];
}

std::string line_of(const Finding& finding) { return line_text(without_probe(place_of(finding))); }

std::string message_text(const Finding& finding) {
  const std::string_view stack = place_of(finding);
  if (awaited_by(finding)) return "";
  if (stack.contains(", in recv\n") || stack.contains("irecv(")) return " in a receive";
  if (stack.contains(", in send\n") || stack.contains("isend(")) return " in a send";
  return stack.contains(".wait()") ? " in a send or a receive" : "";
}

void add_lines(Cause& cause, const Sides& sides) {
  for (const auto& [what, ranks] : by_size(sides) | std::views::take(kSidesShown)) {
    if (const std::string line = line_of(*ranks[0]); !line.empty()) {
      cause.evidence.insert(cause.evidence.begin(), name_ranks({ranks[0]->number()}) + " is" + line);
    }
  }
}

Cause blame(Kind kind, const Ranks& ranks, std::string message, Situation situation) {
  Cause cause{.kind = kind,
              .ranks = numbers_of(ranks),
              .message = std::move(message),
              .hint = std::string(hint_for(situation))};
  if (ranks.empty()) return cause;
  const Finding& first = **std::ranges::min_element(ranks, {}, &Finding::number);
  cause.traceback = without_probe(place_of(first));
  add_last_output(cause, *first.rank);
  return cause;
}

Cause blame_minority(const Sides& sides, std::string message) {
  const auto sorted = by_size(sides);
  const bool has_majority = sorted.size() > 1 && sorted[0].second.size() > sorted[1].second.size();
  Ranks minority;
  for (size_t index = has_majority ? 1 : 0; index < sorted.size(); ++index) {
    minority.insert(minority.end(), sorted[index].second.begin(), sorted[index].second.end());
  }
  Cause cause = blame(Kind::kCollectiveMismatch, minority, std::move(message), Situation::kMismatch);
  add_lines(cause, sides);
  return cause;
}

const channel::Exception* error_in_hand(const Finding& finding) {
  const std::optional<channel::WorkerSample>& sample = finding.rank->sample;
  if (!sample || !sample->handling || recognise(sample->handling->message).meaning >= Meaning::kMismatch) {
    return nullptr;
  }
  return &*sample->handling;
}

Cause blame_divergence(const Sides& sides, std::string message) {
  Ranks all;
  for (const auto& [what, ranks] : sides) all.insert(all.end(), ranks.begin(), ranks.end());
  const Ranks raisers = those(all, error_in_hand);
  if (raisers.empty() || raisers.size() == all.size()) return blame_minority(sides, std::move(message));
  const channel::Exception& error = *error_in_hand(*raisers[0]);
  return {.kind = Kind::kException,
          .ranks = numbers_of(raisers),
          .message = shortened(error.message, kLongestMessage),
          .traceback = error.traceback,
          .evidence = {"it is still being handled, and " + message},
          .hint = std::string(hint_for(Situation::kCollectiveInHandler))};
}

std::string short_message(std::string_view message) {
  message = first_line(message.substr(0, message.find(". This is typically")));
  const size_t path_end = message.find("] ", message.find("gloo/transport"));
  return shortened(path_end == std::string_view::npos ? message : message.substr(path_end + 2),
                   kLongestQuote);
}

void explain_busy(Cause& cause, const Finding& finding) {
  const auto add = [&](std::string fact) { cause.evidence.insert(cause.evidence.begin(), std::move(fact)); };
  if (const channel::Exception* error = error_in_hand(finding)) {
    add("it is handling " + short_message(error->message));
  }
  if (finding.rank->process_state == 'D') {
    add("it is stuck in the kernel (state D): suspect a disk, a mount or a driver");
  }
  if (!finding.rank->sample) return;
  const channel::WorkerSample& sample = *finding.rank->sample;
  const std::string_view innermost = std::string_view(sample.stack).substr(sample.stack.rfind("  File ") + 1);
  if (sample.stack.contains("/bdb.py\"") || sample.stack.contains("/pdb.py\"")) {
    cause.hint = hint_for(Situation::kDebugger);
  } else if (sample.stack.contains(", in _try_get_data\n")) {
    add("it waits for its DataLoader" +
        (sample.loader_stack.empty() ? "" : ", whose process is" + line_text(sample.loader_stack)));
    cause.hint = hint_for(Situation::kSlowLoader);
  } else if (sample.thread_error && innermost.contains("/threading.py\"")) {
    cause = {.kind = Kind::kException,
             .ranks = {finding.number()},
             .message = shortened(sample.thread_error->message, kLongestMessage),
             .traceback = sample.thread_error->traceback,
             .evidence = {"that ended a thread, and the main one waits" + line_of(finding), cause.message},
             .hint = std::string(hint_for(Situation::kThreadDied))};
  } else if (sample.thread_error) {
    add("earlier, one of its threads raised " + short_message(sample.thread_error->message));
  }
}

}  // namespace dtrain::report
