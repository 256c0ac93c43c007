#include <dlfcn.h>

#include "dtrain/common/error.hpp"
#include "dtrain/engine/device/device.hpp"
#include "graph.hpp"

namespace dtrain::engine {

int gpu_count() { return 0; }

bool wastes_gpus() { return ::dlopen("libcuda.so.1", RTLD_LAZY) != nullptr; }

std::function<void()> capture_graph(const std::function<void()>&) {
  throw Error("cannot capture a CUDA graph: this engine was built without CUDA");
}

}  // namespace dtrain::engine
