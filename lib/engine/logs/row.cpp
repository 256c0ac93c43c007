#include "dtrain/engine/logs/row.hpp"

#include <cmath>

#include "dtrain/common/json.hpp"

namespace dtrain::engine {
namespace {

using Json = nlohmann::ordered_json;

double number_at(const Json& json, const char* key) {
  return json.at(key).is_null() ? std::nan("") : json.at(key).get<double>();
}

}  // namespace

void to_json(Json& json, const Row& row) {
  json = {{"step", row.step}, {"epoch", row.epoch}, {"time", row.time}};
  if (row.eval) {
    json["eval"] = *row.eval;
    return;
  }
  json["loss"] = row.loss;
  json["lr"] = row.lr;
  if (row.scale) json["scale"] = *row.scale;
  if (row.skipped) json["skipped"] = true;
}

void from_json(const Json& json, Row& row) {
  row = {.step = json.at("step"), .epoch = json.at("epoch"), .time = json.at("time")};
  if (json.contains("eval")) {
    row.eval = json["eval"].get<Evaluation>();
    return;
  }
  row.loss = number_at(json, "loss");
  row.lr = number_at(json, "lr");
  row.scale = json.value("scale", std::optional<double>());
  row.skipped = json.value("skipped", false);
}

}  // namespace dtrain::engine
