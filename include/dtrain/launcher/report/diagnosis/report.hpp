#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "dtrain/launcher/report/diagnosis/diagnosis.hpp"
#include "dtrain/launcher/report/diagnosis/evidence.hpp"

namespace dtrain::report {

enum class Outcome { kRunning, kSucceeded, kFailed, kStopped };

/// One start of all the workers.
struct Attempt {
  int attempt = 0;
  int world_size = 0;
  double start_seconds = 0;           ///< Since the job started.
  std::optional<double> end_seconds;  ///< Nothing while it runs.
  bool warm = false;                  ///< Every worker started warm. Known once it has ended.
  std::string note;                   ///< Why it ended, if not by success or failure: "node gpu-08 joined".
  Diagnosis diagnosis;
  std::optional<Cause> waiting;  ///< Why ranks had long been waiting, if they still were when it was stopped.
  std::vector<NodeEvidence> nodes;
  bool abridged = false;  ///< Only the outline is left: no evidence, and at most 64 ranks in a list.
  /// From its failure to the next attempt's first step, or to its start if it took none.
  std::optional<double> lost_seconds;
  std::optional<double> failed_seconds;  ///< When that time began, since the job started.
};

bool started_warm(const std::vector<NodeEvidence>& nodes);

/// Diagnoses a finished attempt, and keeps as much of the evidence as a report of bounded size can show.
void conclude(Attempt& attempt, Evidence evidence);

struct LossPoint {
  int64_t step = 0;
  double loss = 0;
};

/// A rank that steadily holds the others up.
struct Straggler {
  int rank = 0;
  std::string host;
  double slowdown = 1;       ///< A step's time, over what it would be without this lag.
  std::string where;         ///< Its extra time goes, as "data.py:41 in decode". May be empty.
  std::string throttled_by;  ///< Of its GPU.
  /// In a report: since the job started, when it was named and when it had caught up or its attempt ended.
  double start_seconds = 0;
  std::optional<double> end_seconds;
};

/// A number over the job's time, of bounded size: a point is the mean of the values of a stretch.
struct Series {
  std::vector<double> seconds;
  std::vector<double> values;
};

struct History {
  Series steps_per_second;
  Series memory_bytes;  ///< Of this node's largest worker.
  std::map<std::string, Series> logged;
};

/// The totals of the attempts that a long job's report no longer lists.
struct DroppedAttempts {
  std::map<std::string, int> endings;  ///< How many there were of each ending_name().
  double lost_seconds = 0;

  void add(const Attempt& attempt);
  int count() const;
};

/// The kind of its root cause, or "resize".
std::string_view ending_name(const Attempt& attempt);

struct Report {
  std::string run;
  std::string command;  ///< The script or job file, without its arguments, which may hold secrets.
  int64_t started = 0;  ///< Seconds since 1970.
  double seconds = 0;
  Outcome outcome = Outcome::kRunning;
  std::optional<int> exit_code;
  std::string reason;  ///< Why the job ended, where no attempt says: "only 1 of 2 nodes joined within 600 s".
  int max_restarts = 0;
  std::vector<Attempt> attempts;  ///< In order.
  DroppedAttempts dropped;
  std::vector<LossPoint> losses;
  std::vector<Straggler> stragglers;
  History history;
  std::map<std::string, std::optional<double>>
      numbers;            ///< The last that were logged; nothing if not finite.
  bool from_log = false;  ///< Read from a saved console log, which `run` names. Its times are only an order.
};

/// Cuts all but the first and the latest attempts down to an outline, so that restarts cost little memory.
void abridge(Report& report);

/// Keeps a long job's first and latest attempts, so that a launcher's memory does not grow with restarts.
void drop_middle_attempts(Report& report);

/// The stored form, abridged, with its format number.
std::string write_report(const Report& report);
/// Throws Error if the text is no report, or one of a later format.
Report read_report(std::string_view text);

void to_json(nlohmann::json& json, Outcome outcome);
void from_json(const nlohmann::json& json, Outcome& outcome);
void to_json(nlohmann::json& json, const Cause& cause);
void from_json(const nlohmann::json& json, Cause& cause);
void to_json(nlohmann::json& json, const Straggler& straggler);
void from_json(const nlohmann::json& json, Straggler& straggler);
void to_json(nlohmann::json& json, const Attempt& attempt);
void from_json(const nlohmann::json& json, Attempt& attempt);

std::string_view name_of(Outcome outcome);
std::string_view name_of(Kind kind);

}  // namespace dtrain::report
