#pragma once

// What the views of a run share.

#include <string>
#include <vector>

#include "dtrain/launcher/runs/control.hpp"

namespace dtrain::runs {

using Row = std::vector<std::string>;

/// A line for each row, with the columns aligned and their text made harmless. A column that only has its
/// heading is left out.
std::string table(std::vector<Row> rows);

/// At most that many columns of a terminal.
std::string cut_to(std::string_view text, size_t columns);

std::string percent_text(double share);
/// "loss 0.31, accuracy 0.9"
std::string numbers_text(const std::map<std::string, std::optional<double>>& numbers);

/// "run NAME is running (attempt 1, 0 restarts spent)", then the rate and the stragglers.
std::vector<std::string> status_lines(const Run& run, const Status& status);
Row worker_heading();
Row worker_row(const report::NodeEvidence& node, const report::RankEvidence& rank);
/// As "running" or "unreachable".
std::string state_of(const report::NodeEvidence& node, const report::RankEvidence& rank);

}  // namespace dtrain::runs
