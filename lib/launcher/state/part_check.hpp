#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "dtrain/common/kept_state.hpp"

namespace dtrain::state {

/// The tensors that keep a part from being kept.
struct BadTensors {
  std::set<std::string> changed;          ///< They have another sum than at the commit.
  std::optional<std::string> not_finite;  ///< The first of the others with a NaN or an infinity.
};

/// Reads a safetensors file, once, against what its worker has said of it. Throws Error if it is malformed.
BadTensors check_part(std::string_view file, const Copied& copied);

}  // namespace dtrain::state
