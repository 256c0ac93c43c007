#pragma once

#include <filesystem>
#include <optional>

namespace dtrain::agent {

/// The folder to put on PYTHONPATH so that Python workers load the probe. It is unpacked into the state
/// folder once for each version, where Python can cache its bytecode. Warns and returns nothing on failure.
std::optional<std::filesystem::path> install_probe();

}  // namespace dtrain::agent
