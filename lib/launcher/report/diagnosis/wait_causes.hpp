#pragma once

// Puts ranks that wait into words, and makes causes of them.

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "wait_graph.hpp"

namespace dtrain::report {

using channel::Collective;
using Ranks = WaitGraph::Ranks;
/// Ranks by the words for what they are doing.
using Sides = std::map<std::string, Ranks>;

inline constexpr size_t kSidesShown = 4;

template <typename Predicate>
Ranks those(const Ranks& ranks, Predicate predicate) {
  Ranks chosen;
  for (const Finding* finding : ranks) {
    if (predicate(*finding)) chosen.push_back(finding);
  }
  return chosen;
}

/// Keeps the ranks that pass, unless none does.
template <typename Predicate>
void narrow(Ranks& ranks, Predicate predicate) {
  if (Ranks chosen = those(ranks, predicate); !chosen.empty()) ranks = std::move(chosen);
}

template <typename Words>
Sides sides_of(const Ranks& ranks, Words words) {
  Sides sides;
  for (const Finding* rank : ranks) sides[words(*rank)].push_back(rank);
  return sides;
}

std::vector<int> numbers_of(const Ranks& ranks);
std::string names_of(const Ranks& ranks);
/// What must be the same on every member. Scatters and all-to-alls may differ in their inputs.
std::string call_text(const Collective& collective);
std::string position_text(const Collective& collective);
std::string wait_text(const Finding& finding);
/// The largest first.
std::vector<std::pair<std::string, Ranks>> by_size(const Sides& sides);
/// "ranks 0-1 VERB all_reduce; rank 2 VERB broadcast"
std::string sides_text(const Sides& sides, std::string_view verb);
/// The stack at which the rank failed, or else was last seen.
std::string_view place_of(const Finding& finding);
/// " at train.py:88 in main", or nothing.
std::string line_text(std::string_view stack);
std::string line_of(const Finding& finding);
/// " in a receive" or the like, for a rank that its stack shows waiting for a message; else nothing.
std::string message_text(const Finding& finding);
/// The cause's own stack is that of one side only.
void add_lines(Cause& cause, const Sides& sides);
Cause blame(Kind kind, const Ranks& ranks, std::string message, Situation situation);
/// Blames all but the largest side, or everyone where no side is the largest.
Cause blame_minority(const Sides& sides, std::string message);
/// The rank's own error that it has yet to finish handling, or null.
const channel::Exception* error_in_hand(const Finding& finding);
/// Where only some ranks are handling an exception, as in `finally: barrier()`, that is what parted them.
Cause blame_divergence(const Sides& sides, std::string message);
/// Without the source path and the advice that Gloo puts around its words.
std::string short_message(std::string_view message);
/// What else there is to say of a rank that is busy, and not waiting for another.
void explain_busy(Cause& cause, const Finding& finding);

}  // namespace dtrain::report
