#pragma once

#include <filesystem>
#include <optional>

#include "dtrain/launcher/job/route.hpp"
#include "dtrain/launcher/options/settings.hpp"

namespace dtrain::agent {

/// A wait is noticed up to two checks late, so checks come several times as often as the shortest limit.
double check_interval(const rendezvous::Rules& rules);

/// What every worker of this node gets, in any attempt.
os::Environment node_environment(const options::Settings& settings,
                                 const std::optional<std::filesystem::path>& probe,
                                 const std::optional<std::filesystem::path>& run_folder);

/// What depends on the worker and the attempt. A spare or a halted worker takes these on when it starts.
os::Environment attempt_variables(const options::Settings& settings, const rendezvous::Rules& rules,
                                  const rendezvous::Start& start, const job::Route& route, int local_rank,
                                  const std::filesystem::path& error_file);

}  // namespace dtrain::agent
