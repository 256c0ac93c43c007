#pragma once

#include "dtrain/engine/logs/row.hpp"
#include "dtrain/engine/optim/scaler.hpp"
#include "dtrain/engine/optim/schedule.hpp"

namespace dtrain::engine {

/// The best evaluation so far, by one metric.
struct Record {
  std::string metric;
  Evaluation best;  ///< With no metrics until there has been one.
  int64_t evaluations_since = 0;

  /// Returns whether the evaluation beats the record by more than `margin`.
  bool observe(const Evaluation& evaluation, double margin);
};

/// All that a resume needs besides tensors. Every rank holds the same, but for its clock.
/// The place in the data and all random numbers follow from `step`.
struct State {
  /// Where a checkpoint's metadata has it.
  static constexpr const char* kKey = "state";

  int64_t step = 0;       ///< Finished steps.
  int64_t concluded = 0;  ///< The latest step whose pause is over: its evaluation, and the change of stage.
  double started_at = 0;
  SchedulePosition schedule;
  std::optional<LossScaler::State> scaler;
  Record stopping;
  Record kept;  ///< Of the weights in best.safetensors.
  std::optional<Row> evaluated;
  std::vector<Row> latest_rows;

  /// Rises with every step and every pause.
  int64_t progress() const { return step + concluded; }

  std::string encode() const;
  static State decode(const std::string& text);

  /// From a checkpoint of format 1, which counted epochs, and kept a record's value without its metric. That
  /// is found among the `logged` evaluations.
  static State decode_format_1(const std::string& text, int64_t steps_per_epoch,
                               const std::vector<Row>& logged);
};

}  // namespace dtrain::engine
