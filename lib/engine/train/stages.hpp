#pragma once

#include "dtrain/engine/train/job.hpp"

namespace dtrain::engine {

/// Fills job.stages, once the data and the models have been read.
void read_stages(Job& job, const Options& root);

}  // namespace dtrain::engine
