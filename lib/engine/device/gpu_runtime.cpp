#include "dtrain/engine/device/gpu_runtime.hpp"

#include <dlfcn.h>

#include <filesystem>

#include <ATen/Context.h>
#include <fmt/format.h>

namespace dtrain::engine {
namespace {

struct Loaded {
  bool has_driver = false;
  std::unique_ptr<const GpuRuntime> runtime;
  /// Why there is a driver and no runtime.
  std::string problem;
};

std::filesystem::path libtorch_folder() {
  Dl_info found{};
  ::dladdr(reinterpret_cast<void*>(&at::globalContext), &found);
  return std::filesystem::path(found.dli_fname).parent_path();
}

/// CUDA's half of LibTorch is loaded only beside NVIDIA's driver. So one engine serves a torch with CUDA and
/// one without, and a host without GPUs does not wait for a gigabyte of libraries.
Loaded load() {
  if (::dlopen("libcuda.so.1", RTLD_LAZY) == nullptr) return {};
  const std::filesystem::path torch_cuda = libtorch_folder() / "libtorch_cuda.so";
  if (!exists(torch_cuda)) {
    return {.has_driver = true,
            .problem = fmt::format("the torch in {} has no CUDA. Install one that has",
                                   torch_cuda.parent_path().native())};
  }
  void* library = ::dlopen(torch_cuda.c_str(), RTLD_LAZY | RTLD_GLOBAL);
  if (library != nullptr) library = ::dlopen("libdtrain_cuda.so", RTLD_NOW);
  if (library == nullptr) {
    return {.has_driver = true,
            .problem = fmt::format("{}. Build dtrain against this host's torch", ::dlerror())};
  }
  const auto make = reinterpret_cast<decltype(&dtrain_make_cuda)>(::dlsym(library, "dtrain_make_cuda"));
  return {.has_driver = true, .runtime = std::unique_ptr<const GpuRuntime>(make())};
}

Loaded& loaded() {
  static Loaded once = load();
  return once;
}

/// LibTorch remembers that it has no CUDA from the first time it is asked, so this must come before main.
[[maybe_unused]] const Loaded& loaded_early = loaded();

}  // namespace

std::unique_ptr<const GpuRuntime>& gpu_runtime() { return loaded().runtime; }

std::optional<std::string> why_no_gpu() {
  if (!loaded().has_driver) return std::nullopt;
  return gpu_runtime() ? gpu_runtime()->problem() : loaded().problem;
}

}  // namespace dtrain::engine
