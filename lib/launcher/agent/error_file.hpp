#pragma once

// torchrun's error.json, which PyTorch's @record decorator writes. These calls block.

#include <filesystem>
#include <optional>

#include "dtrain/common/channel.hpp"

namespace dtrain::agent {

/// Nothing if the file is absent or malformed.
std::optional<channel::Exception> read_error_file(const std::filesystem::path& file);

/// Returns false, with errno set, on failure.
bool write_error_file(const std::filesystem::path& file, const channel::Exception& exception,
                      std::optional<int> exit_code = std::nullopt);

}  // namespace dtrain::agent
