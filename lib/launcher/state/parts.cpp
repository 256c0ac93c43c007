#include "parts.hpp"

#include <algorithm>
#include <map>
#include <ranges>

#include <fmt/format.h>

#include "dtrain/common/text.hpp"

namespace dtrain::state {
namespace {

/// More than any job has. It bounds what a file's name can make us count to.
constexpr int kMostRanks = 1 << 20;

/// What all nodes have of each commit.
std::map<Commit, Holding> pool(const Holdings& holdings) {
  std::map<Commit, Holding> all;
  for (const Holding& holding : holdings | std::views::join) {
    Holding& sum = all.try_emplace(holding.commit, Holding{holding.commit}).first->second;
    sum.ranks = std::max(sum.ranks, holding.ranks);
    sum.shared = std::max(sum.shared, holding.shared);
    sum.was_whole = sum.was_whole || holding.was_whole;
    std::vector<int> own;
    std::ranges::set_union(sum.own, holding.own, std::back_inserter(own));
    sum.own = std::move(own);
  }
  return all;
}

std::string first_missing(const Holding& holding) {
  int rank = 0;
  while (std::ranges::binary_search(holding.own, rank)) ++rank;
  if (holding.ranks == 0) return "every rank's part";
  return rank < holding.ranks ? Part{false, rank, holding.ranks}.file_name() : "a shared part";
}

}  // namespace

std::string Part::file_name() const {
  return fmt::format("{}-{}-of-{}.safetensors", shared ? "shared" : "rank", index, count);
}

std::optional<Part> Part::parse(std::string_view file_name) {
  const auto fields = split(file_name.substr(0, file_name.find('.')), '-');
  if (fields.size() != 4) return std::nullopt;
  const Part part{fields[0] == "shared", parse_number<int>(fields[1]).value_or(0),
                  parse_number<int>(fields[3]).value_or(0)};
  const bool valid = part.index < part.count && part.count <= kMostRanks && part.file_name() == file_name;
  return valid ? std::optional(part) : std::nullopt;
}

std::string Commit::name() const { return fmt::format("step-{:09}-{}", step, tag); }

std::optional<Commit> Commit::parse(std::string_view name) {
  const auto fields = split(name, '-');
  if (fields.size() != 3 || fields[2].find_first_not_of("0123456789abcdef.") != std::string_view::npos) {
    return std::nullopt;
  }
  const Commit commit{parse_number<int64_t>(fields[1]).value_or(0), std::string(fields[2])};
  return commit.name() == name ? std::optional(commit) : std::nullopt;
}

Holding Holding::of(const Commit& commit, const std::set<Part>& parts) {
  Holding holding{commit};
  std::map<int, int> shared;
  for (const Part& part : parts) {
    if (part.shared) {
      if (++shared[part.count] == part.count) holding.shared = part.count;
    } else if (holding.own.empty() || part.count == holding.ranks) {
      holding.ranks = part.count;
      holding.own.push_back(part.index);
    }
  }
  return holding;
}

Choice choose(const Holdings& holdings) {
  Choice choice;
  const std::map<Commit, Holding> all = pool(holdings);
  for (auto latest = all.rbegin(); latest != all.rend() && !choice.commit; ++latest) {
    const Holding& holding = latest->second;
    if (holding.is_whole()) {
      choice.commit = holding.commit;
    } else if (!choice.broken || (holding.was_whole && !choice.broken->was_whole)) {
      choice.broken = holding;
      choice.missing = first_missing(holding);
    }
  }
  return choice;
}

std::vector<Source> sources(const Holdings& holdings, const Commit& commit, int node, int first_rank,
                            int workers, int world_size) {
  const int ranks = pool(holdings).at(commit).ranks;
  const auto is_needed = [&](int rank) {
    return ranks != world_size || (rank >= first_rank && rank < first_rank + workers);
  };
  std::vector<Source> found;
  std::set<int> own;
  bool has_shared = false;
  // Starting from itself also spreads the nodes over the sources.
  for (size_t offset = 0; offset < holdings.size(); ++offset) {
    const int source = static_cast<int>((node + offset) % holdings.size());
    const auto holding = std::ranges::find(holdings[source], commit, &Holding::commit);
    if (holding == holdings[source].end()) continue;
    for (const int rank : holding->own) {
      if (is_needed(rank) && own.insert(rank).second) found.push_back({{false, rank, ranks}, source});
    }
    for (int index = 0; !has_shared && index < holding->shared; ++index) {
      found.push_back({{true, index, holding->shared}, source});
    }
    has_shared = has_shared || holding->shared > 0;
  }
  return found;
}

}  // namespace dtrain::state
