#pragma once

#include <string>
#include <vector>

namespace dtrain::engine {

/// The candidate that `name` most looks like a misspelling of, or "" if none is close.
std::string nearest_name(const std::string& name, const std::vector<std::string>& candidates);

/// "did you mean X?" if a candidate is close, and otherwise a list of them.
std::string suggest(const std::string& name, const std::vector<std::string>& candidates);

/// Whether a shell pattern matches a dotted name, or a module above it: "layer1" covers "layer1.0.weight".
bool covers(const std::string& pattern, const std::string& name);
bool any_covers(const std::vector<std::string>& patterns, const std::string& name);

}  // namespace dtrain::engine
