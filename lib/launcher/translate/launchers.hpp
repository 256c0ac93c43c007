#pragma once

#include "dtrain/launcher/options/command_line.hpp"

namespace dtrain::translate {

// Each changes the line, and returns the variables that the workers get besides. Both throw UsageError.

/// May leave DeepSpeed's flags on the line.
os::Environment from_accelerate(options::CommandLine& line, const os::Environment& environment);
os::Environment from_deepspeed(options::CommandLine& line, const os::Environment& environment);

}  // namespace dtrain::translate
