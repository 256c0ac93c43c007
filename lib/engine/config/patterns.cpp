#include "dtrain/engine/config/patterns.hpp"

#include <fnmatch.h>

#include <algorithm>

namespace dtrain::engine {

bool covers(const std::string& pattern, const std::string& name) {
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
         ::fnmatch((pattern + ".*").c_str(), name.c_str(), 0) == 0;
}

bool any_covers(const std::vector<std::string>& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return covers(pattern, name); });
}

}  // namespace dtrain::engine
