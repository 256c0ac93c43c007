#include "events.hpp"

#include <set>

#include "dtrain/common/clock.hpp"
#include "dtrain/common/json.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/os/host.hpp"
#include "dtrain/launcher/report/diagnosis/strings.hpp"
#include "dtrain/launcher/report/rendering/text.hpp"

namespace dtrain::agent {
namespace {

// An event has to fit a pipe, even if each of its bytes is escaped.
constexpr size_t kLongestEventText = 2000;
constexpr size_t kMostEventRanks = 256;

nlohmann::json cause_json(const std::optional<report::Cause>& cause) {
  if (!cause) return nullptr;
  return {{"kind", name_of(cause->kind)},
          {"ranks", std::span(cause->ranks).first(std::min(cause->ranks.size(), kMostEventRanks))},
          {"message", report::shortened(cause->message, kLongestEventText)}};
}

}  // namespace

std::string Events::line(const char* kind, std::string_view text, nlohmann::json event) const {
  event["event"] = kind;
  event["text"] = report::shortened(
      report::printable(fmt::format("{}: {}", name_.empty() ? report_.command : name_, text)),
      kLongestEventText);
  event["run"] = report_.run;
  event["name"] = name_;
  event["host"] = os::host_name();
  event["time"] = wall_seconds();
  if (!event.contains("attempt")) {
    event["attempt"] = report_.attempts.empty() ? 0 : report_.attempts.back().attempt;
  }
  return dump_json(event) + '\n';
}

std::string Events::failure(const report::Attempt& attempt) const {
  const std::optional<report::Cause>& cause = attempt.diagnosis.root_cause;
  return line("failure", report::headline(*cause, attempt.nodes),
              {{"attempt", attempt.attempt}, {"root_cause", cause_json(cause)}});
}

std::string Events::restart(const report::Attempt& attempt) const {
  return line("restart",
              fmt::format("attempt {} has started, with {}", attempt.attempt + 1,
                          counted(attempt.world_size, "worker")),
              {{"attempt", attempt.attempt}, {"world_size", attempt.world_size}});
}

std::string Events::long_wait(const rendezvous::LongWait& wait) const {
  const std::string text =
      wait.cause ? wait.cause->message : fmt::format("ranks have waited for {}", duration_text(wait.seconds));
  return line(wait.stalled ? "stall" : "hang", text,
              {{"seconds", wait.seconds}, {"root_cause", cause_json(wait.cause)}});
}

std::string Events::stragglers(const std::vector<report::Straggler>& stragglers) const {
  constexpr size_t kMostInEvent = 16;
  return line("straggler", some_of(report::describe(stragglers), 3, "; "),
              {{"stragglers", std::span(stragglers).first(std::min(stragglers.size(), kMostInEvent))}});
}

std::string Events::end() const {
  const bool has_failed = report_.outcome != report::Outcome::kSucceeded && !report_.attempts.empty();
  const auto cause = has_failed ? report_.attempts.back().diagnosis.root_cause : std::nullopt;
  const std::string why = cause ? report::headline(*cause, report_.attempts.back().nodes) : report_.reason;
  return line("end", fmt::format("{}{}{}", report::outcome_text(report_), why.empty() ? "" : ": ", why),
              {{"outcome", report_.outcome},
               {"exit_code", report_.exit_code},
               {"seconds", report_.seconds},
               {"root_cause", cause_json(cause)}});
}

int reporting_node(const report::Attempt& attempt, int nodes) {
  std::set<int> gone;
  for (const report::NodeEvidence& node : attempt.nodes) {
    if (!node.lost.empty() || node.stop_signal != 0) gone.insert(node.node_rank);
  }
  int first = 0;
  while (gone.contains(first)) ++first;
  return first < nodes ? first : 0;
}

std::string event_line(const std::string& run, const report::Attempt& attempt) {
  nlohmann::ordered_json event{{"event", attempt.end_seconds ? "attempt-ended" : "attempt-started"},
                               {"run", run},
                               {"attempt", attempt.attempt},
                               {"world_size", attempt.world_size},
                               {"seconds", attempt.end_seconds.value_or(attempt.start_seconds)}};
  if (const auto& cause = attempt.diagnosis.root_cause) {
    event["root_cause"] = {
        {"kind", name_of(cause->kind)}, {"ranks", cause->ranks}, {"message", cause->message}};
  }
  return dump_json(event) + '\n';
}

}  // namespace dtrain::agent
