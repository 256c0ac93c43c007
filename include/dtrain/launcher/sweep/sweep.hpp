#pragma once

#include "dtrain/launcher/options/command_line.hpp"

namespace dtrain::sweep {

/// Those that `dtrain sweep` takes besides the flags of `launch`, which are for each trial.
std::span<const options::Flag> flags();

/// Runs the trials that have not finished yet, and prints the ranking. Returns the exit code. Throws Error.
int run(const options::CommandLine& line, const os::Environment& environment);

/// `dtrain` with this one argument prints what its node has, for a sweep on another node.
inline constexpr std::string_view kDescribeCommand = "--describe-node";
std::string describe_node(const os::Environment& environment);

}  // namespace dtrain::sweep
