#pragma once

#include <string>
#include <vector>

#include "progress_tracker.hpp"

namespace dtrain::agent {

/// A run's figures in Prometheus's text format.
std::string metrics_text(const report::Report& report);
/// `nodes` has this node, if it has a part in the running attempt.
std::string metrics_text(const std::vector<report::NodeEvidence>& nodes, const ProgressTracker& tracker);
std::string metrics_text(const std::vector<report::GpuFigures>& gpus);

}  // namespace dtrain::agent
