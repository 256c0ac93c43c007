#include <functional>
#include <map>
#include <ranges>

#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/os/gpus.hpp"
#include "dtrain/launcher/os/resources.hpp"

namespace dtrain::os {
namespace {

namespace fs = std::filesystem;
using Cpus = std::vector<int>;

class Topology {
 public:
  explicit Topology(const fs::path& root) : sys_(root / "sys") {}

  /// A host with one memory node reports -1.
  int node_of(const Gpu& gpu) const {
    return std::max(0, first_number(sys_ / "bus/pci/devices" / gpu.pci_address / "numa_node"));
  }
  Cpus cpus_of_node(int node) const {
    return parse_cpu_list(
        read_file(sys_ / fmt::format("devices/system/node/node{}/cpulist", node)).value_or(""));
  }
  int socket_of(int cpu) const { return first_number(folder_of(cpu) / "topology/physical_package_id"); }
  int core_of(int cpu) const { return first_number(folder_of(cpu) / "topology/thread_siblings_list"); }

  /// The first CPU that shares this one's outermost cache, which the kernel lists last.
  int complex_of(int cpu) const {
    int complex = 0;
    for (int index = 0;; ++index) {
      const fs::path file = folder_of(cpu) / fmt::format("cache/index{}/shared_cpu_list", index);
      if (!exists(file)) return complex;
      complex = first_number(file);
    }
  }

 private:
  static int first_number(const fs::path& file) {
    const auto text = read_file(file);
    if (!text) throw Error("--numa-binding: cannot read {}: {}", file.native(), error_text());
    return parse_number<int>(text->substr(0, text->find_first_of(",-", 1))).value_or(0);
  }
  fs::path folder_of(int cpu) const { return sys_ / fmt::format("devices/system/cpu/cpu{}", cpu); }

  fs::path sys_;
};

std::vector<Cpus> group_by(const Cpus& cpus, const std::function<int(int)>& key) {
  std::map<int, Cpus> groups;
  for (const int cpu : cpus) groups[key(cpu)].push_back(cpu);
  return groups | std::views::values | std::views::as_rvalue | std::ranges::to<std::vector>();
}

/// Deals whole cores out in runs; the first GPUs get what does not divide.
Cpus share_of_cores(const std::vector<Cpus>& cores, size_t position, size_t sharers) {
  if (cores.size() < sharers) {
    throw Error("--numa-binding exclusive: {} GPUs share {}. Use --numa-binding node.", sharers,
                counted(cores.size(), "core"));
  }
  const auto start = [&](size_t at) {
    return at * (cores.size() / sharers) + std::min(at, cores.size() % sharers);
  };
  Cpus cpus;
  for (size_t core = start(position); core < start(position + 1); ++core) {
    cpus.insert(cpus.end(), cores[core].begin(), cores[core].end());
  }
  std::ranges::sort(cpus);
  return cpus;
}

}  // namespace

Cpus cpus_near_gpu(NumaBinding binding, const std::vector<Gpu>& gpus, size_t index, const Cpus& allowed,
                   const fs::path& root) {
  const Topology topology(root);
  const int node = topology.node_of(gpus.at(index));
  Cpus near;
  std::ranges::set_intersection(topology.cpus_of_node(node), allowed, std::back_inserter(near));
  if (near.empty()) {
    throw Error(
        "--numa-binding: GPU {} is on NUMA node {}, where this job may use no CPU. Widen the job's "
        "CPU set, or drop the flag.",
        index, node);
  }
  const auto on_node = [&](const Gpu& gpu) { return topology.node_of(gpu) == node; };
  const size_t position = std::count_if(gpus.begin(), gpus.begin() + static_cast<ptrdiff_t>(index), on_node);

  switch (binding) {
    case NumaBinding::kNode:
      break;
    case NumaBinding::kSocket: {
      const int socket = topology.socket_of(near.front());
      near = allowed;
      std::erase_if(near, [&](int cpu) { return topology.socket_of(cpu) != socket; });
      break;
    }
    case NumaBinding::kExclusive:
      return share_of_cores(group_by(near, [&](int cpu) { return topology.core_of(cpu); }), position,
                            std::ranges::count_if(gpus, on_node));
    case NumaBinding::kCoreComplex: {
      auto complexes = group_by(near, [&](int cpu) { return topology.complex_of(cpu); });
      std::ranges::stable_sort(complexes, std::greater(), &Cpus::size);
      return complexes[position % complexes.size()];
    }
  }
  return near;
}

}  // namespace dtrain::os
