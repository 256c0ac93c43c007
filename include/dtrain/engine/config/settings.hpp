#pragma once

#include <map>
#include <string>

namespace dtrain::engine {

/// Dotted keys and their values in a normal form, leaving out defaults.
using Settings = std::map<std::string, std::string>;

}  // namespace dtrain::engine
