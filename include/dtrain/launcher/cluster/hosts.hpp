#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dtrain/launcher/options/command_line.hpp"

namespace dtrain::cluster {

struct Host {
  std::string name;  ///< As ssh takes it, perhaps with `user@`.
  std::optional<int> slots;
  std::vector<int> gpus;  ///< One for each slot; or none, for the first ones.

  bool operator==(const Host&) const = default;
};

/// All of these throw UsageError.

/// From --hosts or --hostfile, in node-rank order. Empty if neither is given.
std::vector<Host> read_hosts(const options::CommandLine& line);

/// "a:4,b:4", with IPv6 addresses in brackets. "a:2/1/3" has two slots, on GPUs 1 and 3.
std::vector<Host> parse_host_list(std::string_view list);
std::string host_list(const std::vector<Host>& hosts);

/// Lines of `name slots=N`, with `#` comments. `file` is for errors.
std::vector<Host> parse_hostfile(std::string_view text, std::string_view file);

}  // namespace dtrain::cluster
