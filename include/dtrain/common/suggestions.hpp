#pragma once

#include <string>
#include <vector>

namespace dtrain {

/// The candidate that `name` most looks like a misspelling of, or "" if none is close.
std::string nearest_name(const std::string& name, const std::vector<std::string>& candidates);

/// "did you mean X?" if a candidate is close, and otherwise a list of them.
std::string suggest(const std::string& name, const std::vector<std::string>& candidates);

}  // namespace dtrain
