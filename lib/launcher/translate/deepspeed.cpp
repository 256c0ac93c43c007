// The flags by which `deepspeed` chooses among the hosts of a hostfile, and among their GPUs.

#include <numeric>
#include <ranges>

#include <fmt/ranges.h>

#include "dtrain/common/files.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/cluster/hosts.hpp"
#include "dtrain/launcher/options/flags.hpp"
#include "dtrain/launcher/os/gpus.hpp"
#include "dtrain/launcher/rendezvous/rules.hpp"
#include "launchers.hpp"

namespace dtrain::translate {
namespace {

using cluster::Host;
using options::CommandLine;

constexpr const char* kDefaultHostfile = "/job/hostfile";

bool is_this_host(std::string_view name) {
  return name == "localhost" || name == "127.0.0.1" || name == os::host_name();
}

/// GPUs that the user or a scheduler has hidden stay hidden, so there a slot is a place in the visible list.
std::vector<std::string> local_gpus(const os::Environment& environment) {
  const bool ask_driver = !environment.contains("CUDA_VISIBLE_DEVICES");
  return os::gpu_ids(environment, ask_driver ? os::visible_gpus().size() : 0);
}

/// "a:0,2@b" as the slots of each host that it names. None stands for all.
std::map<std::string, std::vector<int>> read_filter(const CommandLine& line, const char* flag,
                                                    const std::vector<Host>& hosts) {
  std::map<std::string, std::vector<int>> named;
  const std::string text = line.text(flag);
  for (const std::string_view entry : split(text, '@')) {
    const std::string_view name = entry.substr(0, entry.find(':'));
    const std::string_view slots = entry.substr(std::min(name.size() + 1, entry.size()));
    const auto host = std::ranges::find_if(hosts, [&](const Host& each) {
      return each.name == name || (is_this_host(each.name) && is_this_host(name) && hosts.size() == 1);
    });
    if (host == hosts.end()) {
      throw line.error(flag, fmt::format("there is no host '{}' in a --hostfile", name));
    }
    std::vector<int>& chosen = named[host->name];
    for (const std::string_view slot : split(slots, ',')) {
      const int number = parse_number<int>(slot).value_or(-1);
      if (number < 0 || number >= host->slots.value_or(rendezvous::kMaxWorkersPerNode) ||
          std::ranges::contains(chosen, number)) {
        throw line.error(
            flag, fmt::format(
                      "{} has no slot '{}' to spare. Its slots count from 0, within any CUDA_VISIBLE_DEVICES",
                      name, slot));
      }
      chosen.push_back(number);
    }
  }
  return named;
}

void filter(const CommandLine& line, std::vector<Host>& hosts) {
  const bool includes = line.has("include");
  const char* flag = includes ? "include" : "exclude";
  if (!line.has(flag)) return;
  for (const char* other : {"exclude", "num-gpus", "num-nodes"}) {
    if (line.has(other) && std::string_view(other) != flag) {
      throw line.error(flag, fmt::format("it does not go with --{}. Give one.", other));
    }
  }
  const auto named = read_filter(line, flag, hosts);
  for (Host& host : hosts) {
    const auto found = named.find(host.name);
    if (found == named.end() || found->second.empty()) {
      if ((found == named.end()) == includes) host.slots = 0;
      continue;
    }
    if (!includes && !host.slots) throw line.error(flag, host.name + " has no GPUs or slots to choose from");
    host.gpus = found->second;
    if (!includes) {
      host.gpus.resize(*host.slots);
      std::ranges::iota(host.gpus, 0);
      std::erase_if(host.gpus, [&](int gpu) { return std::ranges::contains(found->second, gpu); });
    }
    host.slots = host.gpus.size();
  }
  std::erase_if(hosts, [](const Host& host) { return host.slots == 0; });
  if (hosts.empty()) throw line.error(flag, "it leaves nothing to run on");
}

/// The variables of .deepspeed_env, which are for the other hosts.
os::Environment saved_variables(const os::Environment& environment) {
  os::Environment variables;
  const std::string name = os::lookup(environment, "DS_ENV_FILE").value_or(".deepspeed_env");
  for (const std::filesystem::path folder :
       {os::lookup(environment, "HOME").value_or("."), std::string(".")}) {
    const std::string text = read_file(folder / name).value_or("");
    for (std::string_view entry : split(text, '\n')) {
      skip(entry, kByteOrderMark);
      const auto parts = split_once(trim(entry), '=');
      if (parts && !parts->first.starts_with('#')) variables[std::string(parts->first)] = parts->second;
    }
  }
  return variables;
}

/// This launcher is the one of `host`.
os::Environment run_here(CommandLine& line, const Host& host, const os::Environment& environment) {
  if (host.slots) line.set_default("nproc-per-node", std::to_string(*host.slots), "DeepSpeed's flags");
  if (host.gpus.empty()) return {};
  const std::vector<std::string> visible = local_gpus(environment);
  const auto name = [&](size_t gpu) { return gpu < visible.size() ? visible[gpu] : std::to_string(gpu); };
  return {{"CUDA_VISIBLE_DEVICES", fmt::to_string(fmt::join(host.gpus | std::views::transform(name), ","))}};
}

os::Environment place(CommandLine& line, const os::Environment& environment) {
  if (!line.has("hosts") && std::filesystem::exists(kDefaultHostfile)) {
    line.set_default("hostfile", kDefaultHostfile, "DeepSpeed's default");
  }
  std::vector<Host> hosts = cluster::read_hosts(line);
  const bool has_list = !hosts.empty();
  if (!has_list) {
    const int gpus = line.has("num-gpus") ? 0 : static_cast<int>(local_gpus(environment).size());
    hosts.push_back({"localhost", gpus > 0 ? std::optional(gpus) : std::nullopt});
  }
  filter(line, hosts);
  if (line.has("num-gpus")) {
    for (Host& host : hosts) host.slots = line.integer("num-gpus", 1, 1, rendezvous::kMaxWorkersPerNode);
  }
  if (line.has("num-nodes")) {
    const int nodes = line.integer("num-nodes", 1, 1, has_list ? std::ssize(hosts) : rendezvous::kMaxNodes);
    if (has_list) hosts.resize(nodes);
    if (nodes > 1 && !has_list && !line.has("master-addr") && !line.has("rdzv-endpoint") &&
        !environment.contains("SLURM_JOB_ID")) {
      throw line.error("num-nodes", "name the hosts in a --hostfile");
    }
    line.set_default("nnodes", std::to_string(nodes), "--num_nodes");
  }
  line.remove("hostfile");
  line.remove("hosts");
  if (line.has("no-ssh") && has_list) {
    if (!line.has("node-rank")) throw line.error("no-ssh", "give each host its --node_rank");
    line.set_default("nnodes", std::to_string(hosts.size()), "--hostfile");
    line.set_default("master-addr", hosts.front().name, "--hostfile");
    return run_here(line, hosts[line.integer("node-rank", 0, 0, static_cast<int>(hosts.size()) - 1)],
                    environment);
  }
  if (hosts.size() == 1 && is_this_host(hosts.front().name)) {
    for (const char* flag : {"export", "ssh-command", "remote-dtrain"}) line.remove(flag);
    return run_here(line, hosts.front(), environment);
  }
  line.set("hosts", cluster::host_list(hosts));
  return saved_variables(environment);
}

}  // namespace

os::Environment from_deepspeed(CommandLine& line, const os::Environment& environment) {
  auto flags = options::launch_flags() | std::views::filter([](const options::Flag& flag) {
                 return flag.origin == options::Flag::Origin::kDeepSpeed;
               });
  if (std::ranges::none_of(flags, [&](const options::Flag& flag) { return line.has(flag.name); })) return {};
  const os::Environment variables = place(line, environment);
  if (!line.has("no-local-rank")) line.set_default("local-rank-arg", "underscore", "DeepSpeed's flags");
  for (const options::Flag& flag : flags) line.remove(flag.name);
  line.set("deepspeed-variables", "");
  return variables;
}

}  // namespace dtrain::translate
