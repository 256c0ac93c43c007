#pragma once

#include "dtrain/launcher/os/host.hpp"
#include "dtrain/launcher/report/diagnosis/report.hpp"

namespace dtrain::agent {

/// Leaves a failed job's root cause where a scheduler looks for it: in the launcher's own
/// TORCHELASTIC_ERROR_FILE, and in Kubernetes's termination log if there is one. Blocks.
void leave_root_cause(const report::Report& report, const os::Environment& environment);

}  // namespace dtrain::agent
