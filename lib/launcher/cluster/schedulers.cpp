#include "dtrain/launcher/cluster/schedulers.hpp"

#include <unistd.h>

#include <filesystem>

#include "dtrain/common/phrases.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/os/capture.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/os/network.hpp"
#include "dtrain/launcher/os/processes.hpp"
#include "dtrain/launcher/rendezvous/rules.hpp"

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

void refuse_extra_tasks(const CommandLine& line, int tasks, int nodes) {
  const std::string problem = fmt::format(
      "srun started {} launchers on {}, but one launcher starts all of a node's workers. Use "
      "--ntasks-per-node=1",
      tasks, counted(nodes, "node"));
  if (!line.has("standalone")) throw UsageError("{}, or --standalone for separate jobs.", problem);
  log::warning("{}, unless these are meant to be separate jobs.", problem);
}

constexpr size_t kLongestName = 255;

/// "07-09,12" as 07, 08, 09 and 12. Nothing if it is malformed, or has more than a job can.
std::vector<std::string> numbers_in(std::string_view ranges) {
  std::vector<std::string> numbers;
  for (const std::string_view range : split(ranges, ',')) {
    const auto [first, last] = split_once(range, '-').value_or(std::pair(range, range));
    const auto from = parse_number<uint32_t>(first);
    const auto to = parse_number<uint32_t>(last);
    if (!from || !to || *to < *from || first.size() > kLongestName ||
        numbers.size() + (*to - *from) >= rendezvous::kMaxNodes) {
      return {};
    }
    for (uint64_t each = *from; each <= *to; ++each) {
      numbers.push_back(fmt::format("{:0{}}", each, first.size()));
    }
  }
  return numbers;
}

/// A batch script, or salloc's own shell.
bool runs_outside_steps(pid_t task) {
  // "slurmstepd: [4121.batch]". It is out of sight in a container, and where /proc hides others' processes.
  for (auto above = os::find_process(::getppid()); above; above = os::find_process(above->parent)) {
    if (above->name != "slurmstepd") continue;
    const std::string title = os::command_line_of(above->pid);
    return title.contains(".batch]") || title.contains(".interactive]");
  }
  return os::command_line_of(task).contains("/slurm_script");
}

/// A shell under `srun --pty` or salloc is one person's terminal. A script there runs on every node, as
/// usual.
bool runs_terminal(pid_t task, int tasks) {
  std::error_code unseen;
  const std::string input = std::filesystem::read_symlink(fmt::format("/proc/{}/fd/0", task), unseen);
  if (unseen) return ::isatty(STDIN_FILENO) == 1;
  const std::string command = os::command_line_of(task);
  const auto arguments = split(command, '\0');
  const auto is_operand = [](std::string_view word) { return !word.empty() && !word.starts_with('-'); };
  const bool scripted = !arguments.empty() && arguments.front().ends_with("sh") &&
                        std::any_of(arguments.begin() + 1, arguments.end(), is_operand);
  return input.starts_with("/dev/pts/") && (tasks == 1 || (task != ::getpid() && !scripted));
}

}  // namespace

std::vector<std::string> slurm_nodes(std::string_view list) {
  std::vector<std::string> nodes;
  for (std::string_view rest = list; !rest.empty(); rest.remove_prefix(rest.empty() ? 0 : 1)) {
    std::vector<std::string> names{""};
    while (!rest.empty() && rest.front() != ',') {
      const bool bracket = rest.front() == '[';
      const size_t end = bracket ? rest.find(']') : std::min(rest.find_first_of("[,"), rest.size());
      std::vector<std::string> parts;
      if (end != std::string_view::npos) {
        parts = bracket ? numbers_in(rest.substr(1, end - 1)) : std::vector{std::string(rest.substr(0, end))};
      }
      if (parts.empty() || nodes.size() + names.size() * parts.size() > rendezvous::kMaxNodes ||
          names.back().size() + parts.back().size() > kLongestName) {
        throw UsageError("SLURM_STEP_NODELIST={:.200}: it is not a list of at most {} nodes", list,
                         rendezvous::kMaxNodes);
      }
      for (const std::string& start : std::exchange(names, {})) {
        for (const std::string& part : parts) names.push_back(start + part);
      }
      rest.remove_prefix(end + (bracket ? 1 : 0));
    }
    if (!names.front().empty()) nodes.insert(nodes.end(), names.begin(), names.end());
  }
  return nodes;
}

bool is_slurm_task(const os::Environment& environment) {
  if (!lookup(environment, "SLURM_STEP_NODELIST")) return false;
  const int nodes = number(environment, "SLURM_STEP_NUM_NODES", 1);
  const pid_t task = number(environment, "SLURM_TASK_PID", 0);
  const bool fits_job =
      nodes <= number(environment, "SLURM_JOB_NUM_NODES", nodes) || environment.contains("SLURM_HET_SIZE");
  return fits_job && !runs_outside_steps(task) &&
         !(environment.contains("SLURM_PTY_PORT") &&
           runs_terminal(task, number(environment, "SLURM_STEP_NUM_TASKS", nodes)));
}

void apply_slurm(CommandLine& line, const os::Environment& environment) {
  const int nodes = number(environment, "SLURM_STEP_NUM_NODES", 1);
  const int tasks = number(environment, "SLURM_STEP_NUM_TASKS", nodes);
  if (tasks == nodes) {
    take_gpus(line, environment);
  } else if (!line.has("nnodes") || !admits(line, tasks)) {
    return refuse_extra_tasks(line, tasks, nodes);
  }
  if (tasks == 1 || line.has("standalone") || !admits(line, tasks)) return;

  line.set_default("nnodes", std::to_string(tasks), "SLURM_STEP_NUM_NODES");
  const std::vector<std::string> names = slurm_nodes(lookup(environment, "SLURM_STEP_NODELIST").value_or(""));
  const bool chooses_endpoint = !line.has("rdzv-endpoint") && !line.text("rdzv-backend").starts_with("etcd");
  const bool chooses_address = chooses_endpoint && !line.has("master-addr") && !names.empty();
  if (is_static(line)) {
    // Rank 0 must be where the address leads. A heterogeneous step sorts its list, and not its nodes' ids.
    const auto place = std::ranges::find(names, lookup(environment, "SLURMD_NODENAME").value_or(""));
    if (chooses_address && tasks == nodes && place != names.end() && std::cmp_equal(names.size(), nodes)) {
      line.set_default("node-rank", std::to_string(place - names.begin()), "SLURM_STEP_NODELIST");
    }
    const char* variable = tasks == nodes ? "SLURM_NODEID" : "SLURM_PROCID";
    line.set_default("node-rank", lookup(environment, variable).value_or("0"), variable);
  }
  line.set_default("rdzv-id",
                   fmt::format("slurm-{}.{}", number(environment, "SLURM_JOB_ID", 0),
                               number(environment, "SLURM_STEP_ID", 0)),
                   "SLURM_JOB_ID");
  if (!chooses_endpoint) return;
  if (chooses_address) {
    line.set_default("master-addr", address_of(names.front(), environment), "SLURM_STEP_NODELIST");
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
