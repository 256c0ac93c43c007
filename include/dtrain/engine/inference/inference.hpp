#pragma once

// Using a job's trained model. `weights` may be empty, for model.safetensors in the job's output. Neither
// changes anything in that folder, and both throw UsageError.

#include "dtrain/engine/collectives/placement.hpp"
#include "dtrain/engine/collectives/watch.hpp"
#include "dtrain/engine/config/job_file.hpp"
#include "dtrain/engine/core/evaluation.hpp"

namespace dtrain::engine {

struct Score {
  std::filesystem::path weights;
  std::string data;  ///< "test" or "eval".
  Evaluation evaluation;
  std::set<std::string> notes;

  std::string describe() const;
  std::string json() const;
};

/// On the job's data.test, or else its data.eval. All ranks call it, and only rank 0 gets the score.
std::optional<Score> score_weights(const JobSource& source, const std::filesystem::path& weights,
                                   const Placement& placement, Watch& watch);

/// Writes a prediction for each sample of the inputs: to `output`, or with none to stdout. Returns any notes.
std::set<std::string> predict(const JobSource& source, const std::filesystem::path& weights,
                              const std::vector<std::filesystem::path>& inputs,
                              const std::filesystem::path& output);

}  // namespace dtrain::engine
