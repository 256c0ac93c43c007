#include "dtrain/launcher/os/gpus.hpp"

#include <dlfcn.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/os/pipe.hpp"

namespace dtrain::os {
namespace {

constexpr unsigned kDriverTimeoutSeconds = 60;

/// Calls a function of CUDA's driver API, and returns whether it succeeded.
template <typename... Arguments>
bool call(void* driver, const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(::dlsym(driver, name));
  return function != nullptr && function(arguments...) == 0;
}

/// One "address name" line for each device.
std::string ask_driver() {
  void* driver = ::dlopen("libcuda.so.1", RTLD_NOW);
  int count = 0;
  if (driver == nullptr || !call(driver, "cuInit", 0U) || !call(driver, "cuDeviceGetCount", &count)) {
    return {};
  }
  std::string lines;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    constexpr int kSize = 128;
    std::array<char, kSize> address{};
    std::array<char, kSize> name{};
    int device = 0;
    call(driver, "cuDeviceGet", &device, ordinal);
    call(driver, "cuDeviceGetPCIBusId", address.data(), kSize, device);
    call(driver, "cuDeviceGetName", name.data(), kSize, device);
    lines += fmt::format("{} {}\n", to_lower(address.data()), name.data());
  }
  return lines;
}

}  // namespace

std::vector<Gpu> visible_gpus() {
  Pipe pipe = open_pipe();
  const pid_t child = ::fork();
  if (child < 0) throw Error("cannot count GPUs: {}", error_text());
  if (child == 0) {
    ::alarm(kDriverTimeoutSeconds);
    ::_exit(write_all(pipe.writer.get(), ask_driver()) ? 0 : 1);
  }
  pipe.writer.reset();
  const std::string lines = read_all(pipe.reader.get()).value_or("");
  int status = 0;
  ::waitpid(child, &status, 0);
  if (status != 0) throw Error("cannot count GPUs: NVIDIA's driver hung or crashed. Check nvidia-smi.");

  std::vector<Gpu> gpus;
  for (const std::string_view line : split(lines, '\n')) {
    if (const auto parts = split_once(line, ' ')) {
      gpus.push_back({.name = std::string(parts->second), .pci_address = std::string(parts->first)});
    }
  }
  return gpus;
}

std::vector<std::string> gpu_ids(const Environment& environment, size_t count) {
  std::vector<std::string> ids;
  if (const auto listed = environment.find("CUDA_VISIBLE_DEVICES"); listed != environment.end()) {
    for (const std::string_view entry : split(listed->second, ',')) ids.emplace_back(trim(entry));
  } else {
    while (ids.size() < count) ids.push_back(std::to_string(ids.size()));
  }
  return ids;
}

}  // namespace dtrain::os
