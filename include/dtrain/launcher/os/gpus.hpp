#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "dtrain/launcher/os/host.hpp"

namespace dtrain::os {

struct Gpu {
  std::string name;
  std::string pci_address;  ///< As /sys/bus/pci/devices names it.
};

/// The GPUs that CUDA would give a worker, in its order; none without a driver.
///
/// The driver itself reads CUDA_VISIBLE_DEVICES, so indices, UUIDs and MIG ids mean just what they mean to
/// CUDA. It is loaded in a short-lived child, since it starts threads and holds much memory.
std::vector<Gpu> visible_gpus();

/// What CUDA_VISIBLE_DEVICES calls each GPU that it lists. If it is unset, the first `count` numbers.
std::vector<std::string> gpu_ids(const Environment& environment, size_t count);

enum class NumaBinding { kNode, kSocket, kExclusive, kCoreComplex };

/// Those of the `allowed` CPUs that are near gpus[index]. Reads /sys under `root`. Throws Error if none is.
std::vector<int> cpus_near_gpu(NumaBinding binding, const std::vector<Gpu>& gpus, size_t index,
                               const std::vector<int>& allowed, const std::filesystem::path& root = "/");

}  // namespace dtrain::os
