// How many workers a node runs, and the GPU and CPUs of each.

#include <fmt/format.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/options/settings.hpp"
#include "dtrain/launcher/os/gpus.hpp"
#include "dtrain/launcher/os/resources.hpp"
#include "dtrain/launcher/rendezvous/rules.hpp"

namespace dtrain::options {
namespace {

int count_workers(const CommandLine& line, const std::vector<os::Gpu>& gpus) {
  const std::string wanted = line.text("nproc-per-node");
  if (wanted == "gpu" && gpus.empty()) {
    throw line.error("nproc-per-node",
                     "no GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or give a number.");
  }
  if (wanted == "gpu" || wanted == "auto") {
    return gpus.empty() ? os::usable_cpus() : static_cast<int>(gpus.size());
  }
  if (wanted == "cpu") return os::usable_cpus();
  if (!wanted.empty() && !parse_number<int>(wanted)) {
    throw line.error("nproc-per-node", "give a number, or gpu (NVIDIA's), cpu or auto");
  }
  return line.integer("nproc-per-node", 1, 1, rendezvous::kMaxWorkersPerNode);
}

}  // namespace

std::vector<Slot> read_slots(const CommandLine& line, const os::Environment& environment) {
  const std::string wanted = line.text("nproc-per-node");
  const bool ask_driver = wanted == "gpu" || wanted == "auto" || line.has("numa-binding");
  const std::vector<os::Gpu> gpus = ask_driver ? os::visible_gpus() : std::vector<os::Gpu>();
  std::vector<Slot> slots(count_workers(line, gpus));

  const bool numbered = !gpus.empty() || line.has("virtual-local-rank");
  const std::vector<std::string> ids = os::gpu_ids(environment, numbered ? slots.size() : 0);
  for (size_t index = 0; index < std::min(slots.size(), ids.size()); ++index) slots[index].gpu = ids[index];
  if (line.has("virtual-local-rank") && slots.back().gpu.empty()) {
    throw UsageError("--virtual-local-rank: CUDA_VISIBLE_DEVICES={} has fewer entries than the {}",
                     environment.at("CUDA_VISIBLE_DEVICES"), counted(slots.size(), "worker"));
  }
  if (const auto name = line.find("numa-binding")) {
    if (gpus.size() < slots.size()) {
      throw line.error("numa-binding",
                       fmt::format("each worker needs a GPU to be near, and there are {} for {}", gpus.size(),
                                   counted(slots.size(), "worker")));
    }
    const std::map<std::string, os::NumaBinding> bindings{{"node", os::NumaBinding::kNode},
                                                          {"socket", os::NumaBinding::kSocket},
                                                          {"exclusive", os::NumaBinding::kExclusive},
                                                          {"core-complex", os::NumaBinding::kCoreComplex}};
    for (size_t index = 0; index < slots.size(); ++index) {
      slots[index].cpus = os::cpus_near_gpu(bindings.at(*name), gpus, index, os::allowed_cpus());
    }
  }
  return slots;
}

}  // namespace dtrain::options
