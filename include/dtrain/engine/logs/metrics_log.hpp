#pragma once

#include <optional>
#include <vector>

#include "dtrain/engine/checkpoint/output_folder.hpp"
#include "dtrain/engine/logs/row.hpp"

namespace dtrain::engine {

/// metrics.jsonl and, beside it, TensorBoard's events.
class MetricsLog {
 public:
  /// Makes the log end with `latest`, the last few rows of the state that training goes on from. So a step
  /// that is done again is logged once, and one whose writer died just after it is not lost.
  MetricsLog(const OutputFolder& folder, const std::vector<Row>& latest, bool tensorboard);

  /// The rows of evaluations that the folder's log has.
  static std::vector<Row> evaluations(const OutputFolder& folder);

  /// Throws Error.
  void add(const Row& row);

 private:
  void append(const UniqueFd& file, std::string_view bytes) const;

  const OutputFolder& folder_;
  UniqueFd lines_;
  UniqueFd events_;
};

}  // namespace dtrain::engine
