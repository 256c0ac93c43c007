#include "dtrain/engine/core/evaluation.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

#include "dtrain/common/json.hpp"

namespace dtrain::engine {

std::vector<std::string> metric_names() {
  std::vector<std::string> names(kMetrics.size());
  std::ranges::transform(kMetrics, names.begin(), &Metric::name);
  return names;
}

double Evaluation::metric(const std::string& name) const {
  return metrics.contains(name) ? metrics.at(name) : std::nan("");
}

bool Evaluation::beats(const Evaluation& other, const std::string& name, double margin) const {
  const double sign = std::ranges::find(kMetrics, name, &Metric::name)->higher_is_better ? 1 : -1;
  if (!std::isfinite(metric(name))) return false;
  return !std::isfinite(other.metric(name)) || sign * (metric(name) - other.metric(name)) > margin;
}

std::string Evaluation::describe() const {
  std::vector<std::string> scores;
  for (const Metric& known : kMetrics) {
    if (!metrics.contains(known.name)) continue;
    scores.push_back(fmt::format(fmt::runtime(known.wording), known.shown_factor * metric(known.name)));
  }
  return fmt::format("{} on {} samples", fmt::join(scores, ", "), samples);
}

void to_json(nlohmann::ordered_json& json, const Evaluation& evaluation) {
  for (const Metric& known : kMetrics) {
    if (evaluation.metrics.contains(known.name)) json[known.name] = evaluation.metric(known.name);
  }
  json["samples"] = evaluation.samples;
}

void from_json(const nlohmann::ordered_json& json, Evaluation& evaluation) {
  evaluation = {.samples = json.at("samples")};
  for (const Metric& known : kMetrics) {
    if (!json.contains(known.name)) continue;
    evaluation.metrics[known.name] =
        json[known.name].is_null() ? std::nan("") : json[known.name].get<double>();
  }
}

}  // namespace dtrain::engine
