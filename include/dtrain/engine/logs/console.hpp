#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "dtrain/engine/logs/row.hpp"

namespace dtrain::engine {

/// What the user sees: on a terminal one line that is redrawn, and elsewhere a line for each logged step.
class Console {
 public:
  Console(int64_t total_steps, int64_t total_epochs);
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  /// Leaves the cursor on a fresh line.
  ~Console();

  void say(const std::string& line);

  /// Call for every step, with the size of its global batch.
  void show_step(const Row& row, int64_t samples, bool logged);
  void show_evaluation(const Row& row, bool with_step);

 private:
  using Clock = std::chrono::steady_clock;

  std::string figures(const Row& row) const;
  void draw_bar(const Row& row);

  int64_t total_steps_;
  int64_t total_epochs_;
  bool terminal_;
  bool bar_shown_ = false;
  Clock::time_point started_ = Clock::now();
  Clock::time_point drawn_;
  int64_t steps_ = 0;
  int64_t samples_ = 0;
};

}  // namespace dtrain::engine
