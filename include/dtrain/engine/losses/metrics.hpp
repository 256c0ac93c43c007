#pragma once

#include "dtrain/engine/core/evaluation.hpp"
#include "dtrain/engine/losses/task.hpp"

namespace dtrain::engine {

/// The metrics that go with a task, as sums that batches and ranks can add up.
class Metrics {
 public:
  static constexpr int64_t kTallies = 5;

  /// None.
  Metrics() = default;
  /// Those that the task has with operands like these. `tokens` says that the labels continue a text.
  Metrics(const Task& task, const Tree& output, const Tree& target, bool tokens);

  const std::vector<std::string>& names() const { return names_; }
  const Task& task() const { return task_; }
  /// How many the model tells apart; 0 unless the task is one of classes.
  int64_t classes() const { return classes_; }

  /// A batch's kTallies sums, as doubles.
  Tensor tally(const Tree& output, const Tree& target) const;
  /// Adds the metrics that the totals of the tallies give.
  void conclude(const double* totals, Evaluation& evaluation) const;

 private:
  bool has(const char* name) const;

  Task task_;
  std::vector<std::string> names_;
  int64_t classes_ = 0;
};

}  // namespace dtrain::engine
