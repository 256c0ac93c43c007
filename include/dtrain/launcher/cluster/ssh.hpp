#pragma once

#include <string>
#include <vector>

#include "dtrain/launcher/cluster/hosts.hpp"
#include "dtrain/launcher/options/attachment.hpp"

namespace dtrain::cluster {

/// How to start one node.
struct RemoteLaunch {
  std::string host;
  std::vector<std::string> command;  ///< ssh and its arguments.
  options::attachment::LaunchRequest launch_request;
};

/// One ordinary launcher for each host, with the job's flags and a new token. Throws UsageError.
std::vector<RemoteLaunch> plan_remote_launches(options::CommandLine line, const std::vector<Host>& hosts,
                                               const os::Environment& environment);

/// Runs the job on the hosts, with their output and report brought here. Returns the exit code.
int launch_over_ssh(const options::CommandLine& line, const std::vector<Host>& hosts,
                    const os::Environment& environment);

}  // namespace dtrain::cluster
