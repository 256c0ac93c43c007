#include "environment.hpp"

#include "dtrain/common/channel.hpp"
#include "dtrain/launcher/options/engine.hpp"
#include "dtrain/launcher/os/log.hpp"

namespace dtrain::agent {

double check_interval(const rendezvous::Rules& rules) {
  constexpr double kChecksPerLimit = 12;
  constexpr double kShortest = 0.05;
  double limit = rules.hang_warning > 0 ? rules.hang_warning : 3600;
  for (const double timeout : {rules.hang_timeout, rules.stall_timeout}) {
    if (timeout > 0) limit = std::min(limit, timeout);
  }
  return std::max(limit / kChecksPerLimit, kShortest);
}

os::Environment node_environment(const options::Settings& settings,
                                 const std::optional<std::filesystem::path>& probe,
                                 const std::optional<std::filesystem::path>& run_folder) {
  os::Environment environment = settings.environment;
  environment["LOCAL_WORLD_SIZE"] = std::to_string(settings.workers());
  environment["ROLE_NAME"] = settings.role;
  environment["TORCHELASTIC_RUN_ID"] = settings.job.rules.job_id;
  environment["TORCHELASTIC_USE_AGENT_STORE"] = "True";
  environment["TORCHELASTIC_SIGNALS_TO_HANDLE"] = settings.stop_signal_names;
  environment.try_emplace("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
  if (settings.workers() > 1 && environment.try_emplace("OMP_NUM_THREADS", "1").second) {
    log::debug("OMP_NUM_THREADS is 1 in each worker, since they share the node. Set it to change that.");
  }

  for (const char* own : {channel::kSpareVariable, channel::kRegroupVariable, channel::kRunFolderVariable}) {
    environment.erase(own);  // Inherited if this launcher is itself a worker.
  }
  environment[channel::kCheckIntervalVariable] = fmt::to_string(check_interval(settings.job.rules));
  if (settings.may_restart()) environment[channel::kRegroupVariable] = "1";
  if (run_folder && !settings.program.is_python()) environment[channel::kRunFolderVariable] = *run_folder;
  if (probe) {
    environment[channel::kEngineVariable] = options::engine_folder();
    // The slash tells the probe that there was nothing here before.
    const auto before = os::lookup(environment, "PYTHONPATH");
    environment["PYTHONPATH"] = probe->native() + (before ? ":" + *before : "/");
  }
  return environment;
}

os::Environment attempt_variables(const options::Settings& settings, const rendezvous::Rules& rules,
                                  const rendezvous::Start& start, const job::Route& route, int local_rank,
                                  const std::filesystem::path& error_file) {
  using std::to_string;
  os::Environment variables{
      {"RANK", to_string(start.assignment.first_rank + local_rank)},
      {"WORLD_SIZE", to_string(start.world_size)},
      {"LOCAL_RANK", to_string(settings.virtual_local_rank ? 0 : local_rank)},
      {"GROUP_RANK", to_string(start.assignment.node_rank)},
      {"GROUP_WORLD_SIZE", to_string(start.nodes)},
      {"ROLE_RANK", to_string(start.first_role_rank + local_rank)},
      {"ROLE_WORLD_SIZE", to_string(start.role_size)},
      {"MASTER_ADDR", route.store.host},
      {"MASTER_PORT", to_string(route.store.port)},
      {"TORCHELASTIC_RESTART_COUNT", to_string(start.restarts)},
      {"TORCHELASTIC_MAX_RESTARTS", to_string(rules.max_restarts)},
      {"TORCHELASTIC_ERROR_FILE", error_file},
      {"DTRAIN_ATTEMPT", to_string(start.attempt)},
      {"DTRAIN_JOB", start.launch},
  };
  if (settings.virtual_local_rank) variables["CUDA_VISIBLE_DEVICES"] = settings.slots[local_rank].gpu;
  if (settings.plain_process && start.world_size == 1) variables.erase("LOCAL_RANK");
  if (settings.deepspeed_variables) {
    variables.insert({{"LOCAL_SIZE", to_string(settings.workers())},
                      {"CROSS_RANK", variables["GROUP_RANK"]},
                      {"CROSS_SIZE", variables["GROUP_WORLD_SIZE"]}});
  }
  if (!route.interface.empty() && !settings.environment.contains("GLOO_SOCKET_IFNAME")) {
    variables["GLOO_SOCKET_IFNAME"] = route.interface;
  }
  return variables;
}

}  // namespace dtrain::agent
