#include "dtrain/launcher/cluster/schedulers.hpp"

#include "dtrain/common/phrases.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/os/capture.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/os/network.hpp"

namespace dtrain::cluster {
namespace {

using options::CommandLine;
using os::lookup;

int number(const os::Environment& environment, const char* name, int otherwise) {
  return parse_number<int>(lookup(environment, name).value_or("")).value_or(otherwise);
}

/// Whether --nnodes, if it is given, has room for exactly this many.
bool admits(const CommandLine& line, int nodes) {
  const std::string range = line.text("nnodes", std::to_string(nodes));
  const auto bounds = split(range, ':');
  return !bounds.empty() && parse_number<int>(bounds.front()) <= nodes &&
         nodes <= parse_number<int>(bounds.back());
}

bool is_static(const CommandLine& line) { return line.text("rdzv-backend", "static") == "static"; }

/// A node's name in Slurm need not be a host name.
std::string address_of(const std::string& node, const os::Environment& environment) {
  if (!os::resolve(node).empty()) return node;
  const std::string description = os::capture({"scontrol", "show", "node", node}, environment, 10).output;
  for (const std::string_view field : words(description)) {
    if (field.starts_with("NodeAddr=")) return std::string(split_once(field, '=')->second);
  }
  return node;
}

/// Below the ports that Linux hands out by itself, and apart for the steps of one job.
int port_for(const os::Environment& environment) {
  const auto job = static_cast<uint64_t>(number(environment, "SLURM_JOB_ID", 0));
  return static_cast<int>(20000 +
                          (job * 7 + number(environment, "SLURM_STEP_ID", 0) * uint64_t{1009}) % 9000);
}

void take_gpus(CommandLine& line, const os::Environment& environment) {
  const std::string listed = lookup(environment, "SLURM_STEP_GPUS").value_or("");
  const int gpus = number(environment, "SLURM_GPUS_ON_NODE", static_cast<int>(split(listed, ',').size()));
  if (gpus > 0) line.set_default("nproc-per-node", std::to_string(gpus), "SLURM_GPUS_ON_NODE");
}

void object_to_crowding(const CommandLine& line, int tasks, int nodes) {
  const std::string problem = fmt::format(
      "srun started {} launchers on {}, but one launcher starts all of a node's workers. Use "
      "--ntasks-per-node=1",
      tasks, counted(nodes, "node"));
  if (!line.has("standalone")) throw UsageError("{}, or --standalone for separate jobs.", problem);
  log::warning("{}, unless these are meant to be separate jobs.", problem);
}

}  // namespace

std::string first_slurm_node(std::string_view list) {
  std::string name;
  for (std::string_view rest = list; !rest.empty() && rest.front() != ',';) {
    const bool range = rest.front() == '[';
    const size_t end = range ? rest.find(']') : 0;
    if (end == std::string_view::npos) {
      throw UsageError("SLURM_STEP_NODELIST={}: a bracket is not closed", list);
    }
    name += range ? rest.substr(1, rest.find_first_of(",-]") - 1) : rest.substr(0, 1);
    rest.remove_prefix(end + 1);
  }
  return name;
}

void apply_slurm(CommandLine& line, const os::Environment& environment) {
  // A batch script has no step of its own, and a shell under `srun --pty` or salloc is one person's terminal.
  const auto node_list = lookup(environment, "SLURM_STEP_NODELIST");
  if (!node_list || environment.contains("SLURM_PTY_PORT")) return;
  const int nodes = number(environment, "SLURM_STEP_NUM_NODES", 1);
  const int tasks = number(environment, "SLURM_STEP_NUM_TASKS", nodes);
  if (tasks == nodes) {
    take_gpus(line, environment);
  } else if (!line.has("nnodes") || !admits(line, tasks)) {
    return object_to_crowding(line, tasks, nodes);
  }
  if (tasks == 1 || line.has("standalone") || !admits(line, tasks)) return;

  line.set_default("nnodes", std::to_string(tasks), "SLURM_STEP_NUM_NODES");
  const char* rank_variable = tasks == nodes ? "SLURM_NODEID" : "SLURM_PROCID";
  if (is_static(line)) {
    line.set_default("node-rank", lookup(environment, rank_variable).value_or("0"), rank_variable);
  }
  line.set_default("rdzv-id",
                   fmt::format("slurm-{}.{}", number(environment, "SLURM_JOB_ID", 0),
                               number(environment, "SLURM_STEP_ID", 0)),
                   "SLURM_JOB_ID");
  if (line.has("rdzv-endpoint") || line.text("rdzv-backend").starts_with("etcd")) return;
  if (!line.has("master-addr")) {
    line.set_default("master-addr", address_of(first_slurm_node(*node_list), environment),
                     "SLURM_STEP_NODELIST");
  }
  line.set_default("master-port", std::to_string(port_for(environment)), "SLURM_JOB_ID");
  if (!is_static(line)) {
    line.set_default("rdzv-endpoint",
                     fmt::format("{}:{}", line.text("master-addr"), line.text("master-port")),
                     "SLURM_STEP_NODELIST");
  }
}

void apply_kubernetes(CommandLine& line, const os::Environment& environment) {
  const auto index = lookup(environment, "JOB_COMPLETION_INDEX");
  if (index && line.has("nnodes") && !admits(line, 1) && is_static(line)) {
    line.set_default("node-rank", *index, "JOB_COMPLETION_INDEX");
  }
}

}  // namespace dtrain::cluster
