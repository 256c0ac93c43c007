#pragma once

// The command lines of other launchers, in dtrain's own terms.

#include "dtrain/launcher/options/command_line.hpp"

namespace dtrain::translate {

/// Replaces the flags of `accelerate launch` and of `deepspeed` with dtrain's, and with variables for the
/// workers. What the line already says in dtrain's terms stands. Throws UsageError.
void apply(options::CommandLine& line, os::Environment& environment);

}  // namespace dtrain::translate
