#pragma once

#include "dtrain/engine/train/job.hpp"

namespace dtrain::engine {

/// Notes settings that are each valid, and do not go together.
void check_combinations(const Job& job, const Options& root);

/// Runs samples through the models and losses, so that what does not fit is a mistake in the job.
/// Fits the stages' objectives, and fills job.labels.
void try_out(Job& job, const Options& root);

}  // namespace dtrain::engine
