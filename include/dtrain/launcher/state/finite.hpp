#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>

namespace dtrain::state {

/// The name of a tensor in a safetensors file that holds a NaN or an infinity, other than those of `exempt`.
/// Throws Error if the file is malformed.
std::optional<std::string> find_non_finite(std::string_view file, const std::set<std::string>& exempt);

}  // namespace dtrain::state
