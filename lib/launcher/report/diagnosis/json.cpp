// The stored form of reports and evidence.

#include "dtrain/common/json.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "dtrain/common/error.hpp"
#include "dtrain/launcher/report/diagnosis/profile.hpp"
#include "dtrain/launcher/report/diagnosis/report.hpp"

namespace dtrain::report {
namespace {

constexpr int kFormat = 1;

// In the order of the enumerations.
constexpr auto kOutcomeNames = std::to_array<std::string_view>({"running", "succeeded", "failed", "stopped"});
constexpr auto kKindNames = std::to_array<std::string_view>(
    {"unknown", "exception", "exit-code", "signal", "out-of-memory", "early-exit", "hang",
     "collective-mismatch", "node-lost", "preempted", "start-failed", "hardware"});

/// A name from a later release reads as the first value.
template <typename Enum, size_t Count>
Enum named(const std::array<std::string_view, Count>& names, const nlohmann::json& json) {
  return static_cast<Enum>((std::ranges::find(names, json.get<std::string>()) - names.begin()) % Count);
}

}  // namespace

std::string_view name_of(Outcome outcome) { return kOutcomeNames.at(static_cast<size_t>(outcome)); }
std::string_view name_of(Kind kind) { return kKindNames.at(std::to_underlying(kind)); }

// NOLINTBEGIN(misc-use-internal-linkage): the JSON library finds these by their argument's namespace.
void to_json(nlohmann::json& json, Outcome outcome) { json = name_of(outcome); }
void from_json(const nlohmann::json& json, Outcome& outcome) {
  outcome = named<Outcome>(kOutcomeNames, json);
}
void to_json(nlohmann::json& json, Kind kind) { json = name_of(kind); }
void from_json(const nlohmann::json& json, Kind& kind) { kind = named<Kind>(kKindNames, json); }

DTRAIN_JSON_DECLARED(Exit, code, signal, time, peak_memory_bytes)
DTRAIN_JSON_DECLARED(RankFigures, steps, steps_per_second, seconds_since_step, wait_share, cpu, memory_bytes)
DTRAIN_JSON_DECLARED(RankEvidence, rank, local_rank, pid, gpu, warm, start_error, exit, exception,
                     exception_time, crash_stack, crash_time, stderr_tail, sample, process_state, progress,
                     figures, stop_time, killed, passed_signal)
DTRAIN_JSON_DECLARED(GpuFigures, index, name, use_percent, memory_used_bytes, memory_bytes, celsius,
                     throttled_by, failure, others)
DTRAIN_JSON_DECLARED(HardwareFault, text, local_ranks, fatal)
DTRAIN_JSON_DECLARED(NodeEvidence, host, node_rank, ranks, lost, stop_signal, after_failure, store_port,
                     oom_kills, memory_limit_bytes, shm_size_bytes, shm_used_bytes, kernel_lines, interpreter,
                     gpus, hardware_faults)
DTRAIN_JSON_DECLARED(Cause, kind, ranks, message, traceback, evidence, hint, exit_code, permanent)
DTRAIN_JSON_DECLARED(Diagnosis, root_cause, other_causes, victims, stopped, swallowed)
DTRAIN_JSON_DECLARED(LossPoint, step, loss)
DTRAIN_JSON_DECLARED(Straggler, rank, host, slowdown, where, throttled_by, start_seconds, end_seconds)
DTRAIN_JSON_DECLARED(Series, seconds, values)
DTRAIN_JSON_DECLARED(History, steps_per_second, memory_bytes, logged)
DTRAIN_JSON_DECLARED(DroppedAttempts, endings, lost_seconds)
DTRAIN_JSON_DECLARED(RankProfile, rank, host, profile)
// NOLINTEND(misc-use-internal-linkage)

void to_json(nlohmann::json& json, const Attempt& attempt) {
  json = attempt.diagnosis;
  json["attempt"] = attempt.attempt;
  json["world_size"] = attempt.world_size;
  json["start_seconds"] = attempt.start_seconds;
  json["end_seconds"] = attempt.end_seconds;
  json["lost_seconds"] = attempt.lost_seconds;
  json["failed_seconds"] = attempt.failed_seconds;
  json["warm"] = attempt.warm;
  json["note"] = attempt.note;
  json["waiting"] = attempt.waiting;
  json["abridged"] = attempt.abridged;
  json["nodes"] = attempt.nodes;
}

void from_json(const nlohmann::json& json, Attempt& attempt) {
  attempt = {.attempt = json.value("attempt", 0),
             .world_size = json.value("world_size", 0),
             .start_seconds = json.value("start_seconds", 0.0),
             .end_seconds = json.value("end_seconds", std::optional<double>()),
             .warm = json.value("warm", false),
             .note = json.value("note", ""),
             .diagnosis = json.get<Diagnosis>(),
             .waiting = json.value("waiting", std::optional<Cause>()),
             .nodes = json.value("nodes", std::vector<NodeEvidence>()),
             .abridged = json.value("abridged", false),
             .lost_seconds = json.value("lost_seconds", std::optional<double>()),
             .failed_seconds = json.value("failed_seconds", std::optional<double>())};
}

// NOLINTNEXTLINE(misc-use-internal-linkage)
DTRAIN_JSON_DECLARED(Report, run, command, started, seconds, outcome, exit_code, reason, max_restarts,
                     attempts, dropped, losses, stragglers, history, numbers, from_log)

std::string write_report(const Report& report) {
  Report stored = report;
  abridge(stored);
  // JSON has no NaN.
  std::erase_if(stored.losses, [](const LossPoint& point) { return !std::isfinite(point.loss); });
  nlohmann::json json = stored;
  json["format"] = kFormat;
  return dump_json(json, 1) + '\n';
}

Report read_report(std::string_view text) try {
  const auto json = parse_json(text);
  const int format = json.at("format");
  if (format > kFormat) {
    throw Error("the report has format {}, and this dtrain reads format {}; upgrade dtrain", format, kFormat);
  }
  if (!json.contains("attempts")) throw Error("it is not a dtrain report: it has no attempts");
  return json.get<Report>();
} catch (const nlohmann::json::exception& error) {
  throw Error("it is not a whole dtrain report: {}", error.what());
}

}  // namespace dtrain::report
