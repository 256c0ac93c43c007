#include "slots.hpp"

#include <ranges>

#include "dtrain/common/json.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/cluster/schedulers.hpp"
#include "dtrain/launcher/os/capture.hpp"
#include "dtrain/launcher/os/gpus.hpp"
#include "dtrain/launcher/os/resources.hpp"
#include "dtrain/launcher/sweep/sweep.hpp"

namespace dtrain::sweep {

DTRAIN_JSON(NodeResources, name, gpus, cpus, usable_cpus)

namespace {

constexpr double kSrunPatienceSeconds = 300;

NodeResources this_node(const os::Environment& environment) {
  const size_t gpus = os::visible_gpus().size();
  NodeResources node{
      .gpus = os::gpu_ids(environment, gpus), .cpus = os::allowed_cpus(), .usable_cpus = os::usable_cpus()};
  node.gpus.resize(gpus);  // CUDA stops at the first entry that names no GPU.
  return node;
}

/// Each step sees all that the job has on its node, and the sweep divides that.
std::vector<std::string> srun_on(std::string_view nodes, size_t count) {
  return {"srun",
          "--quiet",
          "--overlap",
          "--whole",
          "--cpu-bind=none",
          "--export=ALL",
          "--ntasks-per-node=1",
          fmt::format("--nodes={}", count),
          fmt::format("--ntasks={}", count),
          fmt::format("--nodelist={}", nodes),
          os::own_executable()};
}

TrialSlot share_of(const NodeResources& node, int index, int slots, int workers) {
  TrialSlot slot{.node = node.name, .threads = std::max(node.usable_cpus / slots / workers, 1)};
  for (int worker = 0; worker < workers && !node.gpus.empty(); ++worker) {
    slot.gpus.push_back(node.gpus[(index * workers + worker) % node.gpus.size()]);
  }
  const auto each = std::ssize(node.cpus) / slots;
  if (node.gpus.empty() && each >= workers) {
    slot.cpus.assign_range(std::span(node.cpus).subspan(index * each, each));
  }
  return slot;
}

}  // namespace

std::string describe_node(const os::Environment& environment) {
  NodeResources node = this_node(environment);
  node.name = os::lookup(environment, "SLURMD_NODENAME").value_or("");
  return dump_json(nlohmann::json(node));
}

std::vector<std::string> dtrain_on(const std::string& node) {
  return node.empty() ? std::vector<std::string>{os::own_executable()} : srun_on(node, 1);
}

std::vector<NodeResources> find_nodes(const os::Environment& environment) {
  const auto list = os::lookup(environment, "SLURM_JOB_NODELIST");
  if (!list || list == os::lookup(environment, "SLURMD_NODENAME")) return {this_node(environment)};
  if (cluster::is_slurm_task(environment) && os::lookup(environment, "SLURM_STEP_NUM_TASKS") != "1") {
    throw UsageError(
        "srun started this sweep several times. Start it without srun: it fills the nodes itself");
  }
  const size_t count = cluster::slurm_nodes(*list).size();
  std::vector<std::string> command = srun_on(*list, count);
  command.emplace_back(kDescribeCommand);
  const std::string output = os::capture(command, environment, kSrunPatienceSeconds).output;
  std::vector<NodeResources> nodes;
  for (const std::string_view line : split(output, '\n')) {
    const auto json = parse_json(line, /*allow_exceptions=*/false);
    if (json.is_object()) nodes.push_back(json.get<NodeResources>());
  }
  if (nodes.size() != count) {
    throw Error("cannot start {} on the nodes {}: {}. Put dtrain where all of them see it",
                os::own_executable().native(), *list, trim(output));
  }
  std::ranges::sort(nodes, {}, &NodeResources::name);
  return nodes;
}

std::vector<TrialSlot> divide(std::span<const NodeResources> nodes, int workers, std::optional<int> count,
                              int trials) {
  const bool has_gpus =
      std::ranges::any_of(nodes, [](const NodeResources& node) { return !node.gpus.empty(); });
  std::vector<int> room;
  for (const NodeResources& node : nodes) {
    room.push_back(has_gpus ? static_cast<int>(node.gpus.size()) / workers
                            : std::max(node.usable_cpus / workers, 1));
  }
  const int all = std::ranges::fold_left(room, 0, std::plus());
  if (all == 0) {
    throw UsageError("no node has a GPU for each of a trial's {}. Lower --nproc-per-node",
                     counted(workers, "worker"));
  }

  std::vector<int> taken(nodes.size());
  const auto load = [&](size_t node) { return (taken[node] + 1.0) / room[node]; };
  for (int left = std::min(count.value_or(all), trials); left > 0; --left) {
    ++taken[std::ranges::min(std::views::iota(size_t{0}, nodes.size()), {}, load)];
  }
  std::vector<TrialSlot> slots;
  for (const auto& [node, here] : std::views::zip(nodes, taken)) {
    for (int index = 0; index < here; ++index) slots.push_back(share_of(node, index, here, workers));
  }
  return slots;
}

}  // namespace dtrain::sweep
