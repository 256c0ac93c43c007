#pragma once

// Phrases that the terminal and the page share.

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "dtrain/launcher/report/diagnosis/report.hpp"

namespace dtrain::report {

/// The summary, without its pointer to `inspect`.
std::string overview(const Report& report, bool colour);

/// "ranks 0-1 lost their connection to it; dtrain stopped rank 3", or nothing.
std::string effects_text(const Report& report, const Diagnosis& diagnosis);

/// "exited with code 1", or what a live rank is doing.
std::string state_text(const RankEvidence& rank);

/// Its traceback, or else the stack of its crash, or else where it was last seen.
std::string stack_of(const RankEvidence& rank);

/// Attempts in a row that ended alike.
struct Repeat {
  std::span<const Attempt> attempts;
  std::string label;   ///< "attempts 2-40", counted from 1.
  std::string ending;  ///< How the last of them ended.
};

std::vector<Repeat> fold_attempts(const Report& report);

/// A line that counts the attempts which the report has dropped; empty if there are none.
std::string dropped_text(const Report& report);

/// The latest attempt that has a root cause, or null.
const Attempt* last_failure(const Report& report);

}  // namespace dtrain::report
