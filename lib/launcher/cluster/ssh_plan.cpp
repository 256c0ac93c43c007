#include <array>

#include <fmt/ranges.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/common/random_hex.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/cluster/ssh.hpp"
#include "dtrain/launcher/options/settings.hpp"
#include "dtrain/launcher/os/capture.hpp"
#include "dtrain/launcher/os/network.hpp"

namespace dtrain::cluster {
namespace {

using options::CommandLine;

/// Passed on without being named: they must agree on all nodes for a job to work.
constexpr std::array kExportedPrefixes{"NCCL_",      "GLOO_",           "TORCH_",
                                       "PYTHONPATH", "OMP_NUM_THREADS", "LOGLEVEL"};

/// --ssh-command is shell text, as GIT_SSH_COMMAND is. Our own arguments stay out of the shell's reach.
std::vector<std::string> ssh(const CommandLine& line, std::initializer_list<std::string> arguments) {
  std::vector<std::string> command{"/bin/sh", "-c",
                                   fmt::format(R"(exec {} "$@")", line.text("ssh-command", "ssh")), "ssh"};
  command.insert(command.end(), arguments);
  return command;
}

/// For the user's login shell, whichever that is.
std::string remote_command(const CommandLine& line) {
  if (const auto path = line.find("remote-dtrain")) return shell_quoted(*path) + " launch --attached";
  return fmt::format(
      R"(sh -c 'test -x "$0" && exec "$0" launch --attached; exec dtrain launch --attached' {})",
      shell_quoted(os::own_executable().native()));
}

os::Environment exported_variables(const CommandLine& line, const os::Environment& environment) {
  os::Environment variables;
  for (const auto& [name, value] : environment) {
    const auto begins = [&name = name](const char* prefix) { return name.starts_with(prefix); };
    if (std::ranges::any_of(kExportedPrefixes, begins)) variables[name] = value;
  }
  const std::string named = line.text("export");
  for (const std::string_view name : split(named, ',')) {
    const auto found = environment.find(trim(name));
    if (found == environment.end()) throw line.error("export", fmt::format("{} is not set here", name));
    variables.insert(*found);
  }
  variables["DTRAIN_TOKEN"] = os::lookup(environment, "DTRAIN_TOKEN").value_or(random_hex(64));
  return variables;
}

/// The name that ssh would really dial, which an alias in the user's configuration hides.
std::string real_name(const CommandLine& line, const Host& host, const os::Environment& environment) {
  const std::string settings = os::capture(ssh(line, {"-G", "--", host.name}), environment, 10).output;
  for (const std::string_view setting : split(settings, '\n')) {
    if (setting.starts_with("hostname ")) return std::string(words(setting).back());
  }
  return host.name.substr(host.name.find('@') + 1);
}

void choose_endpoint(CommandLine& line, const std::vector<Host>& hosts, const os::Environment& environment) {
  if (line.has("rdzv-endpoint") || hosts.size() == 1) return;
  if (!line.has("master-addr")) {
    const auto is_here = [&](const Host& host) {
      return os::names_loopback(real_name(line, host, environment));
    };
    std::string first = real_name(line, hosts.front(), environment);
    if (os::names_loopback(first) && !std::ranges::all_of(hosts, is_here)) first = os::host_name();
    line.set_default("master-addr", first, "--hosts");
  }
  const auto port = static_cast<uint16_t>(20000 + std::stoul(random_hex(7), nullptr, 16) % 9000);
  const os::Endpoint endpoint{line.text("master-addr"),
                              static_cast<uint16_t>(line.integer("master-port", port, 1, 65535))};
  line.set_default("rdzv-endpoint", endpoint.text(), "--hosts");
}

std::string local_python(const os::Environment& environment) try {
  return options::choose_python(environment).path;
} catch (const UsageError&) {
  return {};  // The hosts may still have one.
}

}  // namespace

std::vector<RemoteLaunch> plan_remote_launches(CommandLine line, const std::vector<Host>& hosts,
                                               const os::Environment& environment) {
  for (const char* flag : {"node-rank", "standalone", "local-addr"}) {
    if (line.has(flag)) throw line.error(flag, "it is for one node, and --hosts starts several. Drop it.");
  }
  line.require_program();
  line.set_default("nnodes", std::to_string(hosts.size()), "--hosts");
  line.set_default("rdzv-id", "ssh-" + random_hex(8), "--hosts");
  choose_endpoint(line, hosts, environment);
  const rendezvous::Rules rules = options::read_job(line, environment).rules;
  if (std::cmp_less(hosts.size(), rules.min_nodes) ||
      (rules.fixed_ranks && std::cmp_greater(hosts.size(), rules.max_nodes))) {
    throw line.error("nnodes", fmt::format("it does not fit {}. Drop it.", counted(hosts.size(), "host")));
  }

  const options::attachment::LaunchRequest common{std::filesystem::current_path(), local_python(environment),
                                                  exported_variables(line, environment)};
  std::vector<RemoteLaunch> launches;
  for (const Host& host : hosts) {
    CommandLine own = line;
    for (const char* flag :
         {"hosts", "hostfile", "export", "ssh-command", "remote-dtrain", "report", "detach"}) {
      own.remove(flag);
    }
    own.set_default("node-rank", std::to_string(launches.size()), "--hosts");
    own.set_default("nproc-per-node", host.slots ? std::to_string(*host.slots) : "auto", "--hosts");
    launches.push_back({host.name,
                        ssh(line, {"-T", "-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=15", "--",
                                   host.name, remote_command(line)}),
                        common});
    launches.back().launch_request.words = own.words();
    if (!host.gpus.empty()) {
      launches.back().launch_request.variables["CUDA_VISIBLE_DEVICES"] =
          fmt::to_string(fmt::join(host.gpus, ","));
    }
  }
  return launches;
}

}  // namespace dtrain::cluster
