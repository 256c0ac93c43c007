#include "dtrain/common/suggestions.hpp"

#include <numeric>

#include <fmt/format.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/common/text.hpp"

namespace dtrain {
namespace {

/// Two neighbouring letters that have changed places count as one edit.
size_t edit_distance(const std::string& from, const std::string& to) {
  std::vector<size_t> row(to.size() + 1);
  std::ranges::iota(row, 0);
  std::vector<size_t> above = row;
  for (size_t i = 1; i <= from.size(); ++i) {
    const std::vector<size_t> two_above = std::exchange(above, row);
    row[0] = i;
    for (size_t j = 1; j <= to.size(); ++j) {
      row[j] = std::min({above[j] + 1, row[j - 1] + 1, above[j - 1] + (from[i - 1] == to[j - 1] ? 0 : 1)});
      const bool swapped = i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1];
      if (swapped) row[j] = std::min(row[j], two_above[j - 2] + 1);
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
    const bool overlaps = known.contains(wanted) || wanted.contains(known);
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

}  // namespace dtrain
