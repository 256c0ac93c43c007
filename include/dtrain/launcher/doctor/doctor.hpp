#pragma once

#include <string>
#include <vector>

#include "dtrain/launcher/os/host.hpp"

namespace dtrain::doctor {

struct CheckResult {
  enum class Verdict { kGood, kWarning, kFailure };
  std::string subject;
  Verdict verdict = Verdict::kGood;
  std::string text;  ///< What was found, and the remedy if it is not good.
};

/// Checks that this node can run a job, ending with a real all-reduce between two workers.
std::vector<CheckResult> examine(const os::Environment& environment);

std::string show(const std::vector<CheckResult>& findings);

}  // namespace dtrain::doctor
