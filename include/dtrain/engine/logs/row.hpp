#pragma once

#include <cstdint>
#include <optional>

#include <nlohmann/json_fwd.hpp>

#include "dtrain/engine/core/evaluation.hpp"

namespace dtrain::engine {

/// A line of metrics.jsonl: of a training step, or of the evaluation after one.
struct Row {
  int64_t step = 0;
  int64_t epoch = 0;
  double time = 0;
  double loss = 0;
  double lr = 0;
  std::optional<double> scale;  ///< With fp16, the loss scale that the step used.
  bool skipped = false;
  std::optional<Evaluation> eval;

  bool comes_before(const Row& other) const {
    return std::pair(step, eval.has_value()) < std::pair(other.step, other.eval.has_value());
  }
};

// A number that is not finite travels as null, and comes back as NaN.
void to_json(nlohmann::ordered_json& json, const Row& row);
void from_json(const nlohmann::ordered_json& json, Row& row);

}  // namespace dtrain::engine
