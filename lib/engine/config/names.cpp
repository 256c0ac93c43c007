#include "dtrain/engine/config/names.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/common/text.hpp"

namespace dtrain::engine {
namespace {

size_t edit_distance(const std::string& from, const std::string& to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t best = std::min({row[i] + 1, row[i - 1] + 1, diagonal + (letter == to[i - 1] ? 0 : 1)});
      diagonal = std::exchange(row[i], best);
    }
  }
  return row.back();
}

}  // namespace

std::string nearest_name(const std::string& name, const std::vector<std::string>& candidates) {
  const std::string wanted = to_lower(name.substr(0, 200));
  std::string nearest;
  size_t least = std::min(wanted.size(), std::max<size_t>(3, wanted.size() / 3 + 1));
  for (const std::string& candidate : candidates) {
    const std::string known = to_lower(candidate);
    size_t distance = edit_distance(wanted, known);
    const bool overlaps = known.find(wanted) != std::string::npos || wanted.find(known) != std::string::npos;
    if (overlaps && std::min(wanted.size(), known.size()) > 3) distance = std::min<size_t>(distance, 2);
    if (distance < least) {
      least = distance;
      nearest = candidate;
    }
  }
  return nearest;
}

std::string suggest(const std::string& name, const std::vector<std::string>& candidates) {
  constexpr size_t kMostListed = 40;
  const std::string nearest = nearest_name(name, candidates);
  if (!nearest.empty()) return fmt::format("did you mean {}?", nearest);
  if (candidates.empty()) return "there is none to choose from";
  return "choose from " + some_of(candidates, kMostListed);
}

bool covers(const std::string& pattern, const std::string& name) {
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
         ::fnmatch((pattern + ".*").c_str(), name.c_str(), 0) == 0;
}

bool any_covers(const std::vector<std::string>& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return covers(pattern, name); });
}

}  // namespace dtrain::engine
