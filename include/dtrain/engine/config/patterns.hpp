#pragma once

#include <string>
#include <vector>

namespace dtrain::engine {

/// Whether a shell pattern matches a dotted name, or a module above it: "layer1" covers "layer1.0.weight".
bool covers(const std::string& pattern, const std::string& name);
bool any_covers(const std::vector<std::string>& patterns, const std::string& name);

}  // namespace dtrain::engine
