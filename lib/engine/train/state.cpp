#include "state.hpp"

#include "dtrain/common/json.hpp"

namespace dtrain::engine {

DTRAIN_JSON(SchedulePosition, updates, best, bad_epochs, cooldown, lowered_rates)
DTRAIN_JSON(LossScaler::State, scale, clean_steps)
DTRAIN_JSON(Record, metric, best, evaluations_since)
DTRAIN_JSON(State, step, concluded, started_at, schedule, scaler, stopping, kept, evaluated, latest_rows)

namespace {

using Json = nlohmann::ordered_json;

/// If the log no longer has it, its metric is left for the job to name.
Record record_of_format_1(const Json& stored, const std::vector<Row>& logged) {
  if (stored.at("best").is_null()) return {};
  for (const Row& row : logged) {
    for (const char* metric : {"loss", "accuracy"}) {
      if (row.eval && stored.at("best") == row.eval->metric(metric)) {
        return {metric, *row.eval, stored.at("epochs_since")};
      }
    }
  }
  return {"", {{{"loss", stored.at("best")}, {"accuracy", stored.at("best")}}}, stored.at("epochs_since")};
}

}  // namespace

bool Record::observe(const Evaluation& evaluation, double margin) {
  const bool beaten = evaluation.beats(best, metric, margin);
  if (beaten) best = evaluation;
  evaluations_since = beaten ? 0 : evaluations_since + 1;
  return beaten;
}

std::string State::encode() const { return dump_json(Json(*this)); }

State State::decode(const std::string& text) { return parse_json<Json>(text).get<State>(); }

State State::decode_format_1(const std::string& text, int64_t steps_per_epoch,
                             const std::vector<Row>& logged) {
  Json json = parse_json<Json>(text);
  json["concluded"] = json.at("epochs").get<int64_t>() * steps_per_epoch;
  for (const char* record : {"stopping", "kept"}) json[record] = record_of_format_1(json.at(record), logged);
  json.erase("evaluated");  // It counted ignored labels, so a finished job is scored anew.
  return json.get<State>();
}

}  // namespace dtrain::engine
