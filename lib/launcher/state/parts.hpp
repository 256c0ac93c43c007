#pragma once

// What a commit is made of, and which one a job restores.
//
// Each rank makes two parts, both safetensors files. Its *own* part has what only it holds. Tensors that all
// ranks are known to hold alike are divided among the ranks of each node, as *shared* parts. So a commit is
// whole given every rank's own part, and all the shared parts of any one node.

#include <compare>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace dtrain::state {

struct Part {
  bool shared = false;
  int index = 0;  ///< The rank, or for a shared part the local rank.
  int count = 0;  ///< The ranks of the job, or of the node.

  /// As "rank-3-of-8.safetensors".
  std::string file_name() const;
  static std::optional<Part> parse(std::string_view file_name);
  auto operator<=>(const Part&) const = default;  // NOLINT(modernize-use-nullptr)
};

struct Commit {
  int64_t step = 0;
  std::string tag;  ///< Names the launch and the attempt, since two of them may reach one step.

  /// As "step-000000412-5f0c2a9e.3".
  std::string name() const;
  static std::optional<Commit> parse(std::string_view name);
  auto operator<=>(const Commit&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// What one node has of a commit, in memory or in its folder.
struct Holding {
  Commit commit;
  int ranks = 0;           ///< In the job that made it. 0 if the node has no own part.
  std::vector<int> own;    ///< The ranks whose own parts it has.
  int shared = 0;          ///< The size of a set of shared parts that it has all of. 0 if there is none.
  bool was_whole = false;  ///< Its folder says that every part was once written.

  static Holding of(const Commit& commit, const std::set<Part>& parts);
  bool is_whole() const { return ranks > 0 && std::ssize(own) == ranks && shared > 0; }
};

/// By node rank.
using Holdings = std::vector<std::vector<Holding>>;

struct Choice {
  std::optional<Commit> commit;  ///< The latest that the nodes have whole between them.
  /// The latest after that of which something is missing, and what. One that was once whole comes first.
  std::optional<Holding> broken;
  std::string missing;
};

/// Every node comes to the same choice.
Choice choose(const Holdings& holdings);

struct Source {
  Part part;
  int node = 0;
};

/// Where `node` gets the parts of a whole commit that its ranks need: their own if the job is of the same
/// size, and else all. It is its own source wherever it can be.
std::vector<Source> sources(const Holdings& holdings, const Commit& commit, int node, int first_rank,
                            int workers, int world_size);

}  // namespace dtrain::state
