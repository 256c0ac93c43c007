#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "dtrain/launcher/os/host.hpp"

namespace dtrain::options {

/// Where this dtrain's engine is, if it has one.
std::filesystem::path engine_folder();

/// The version of LibTorch that this dtrain's engine was built for; nothing if it has no engine.
std::optional<std::string> engine_libtorch_version();

/// The engine's executable, checked to find the LibTorch that it was built for. If that takes the Python
/// environment's torch, its folder is added to LD_LIBRARY_PATH in `environment`. Throws Error with the
/// remedy.
std::filesystem::path prepare_engine(os::Environment& environment);

}  // namespace dtrain::options
