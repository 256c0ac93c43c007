#include "waits.hpp"

#include <algorithm>
#include <cctype>
#include <map>
#include <set>
#include <unordered_map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/report/text.hpp"
#include "strings.hpp"
#include "traceback.hpp"

namespace dtrain::report {
namespace {

using channel::Collective;
using Ranks = std::vector<const Finding*>;
/// Ranks by the words for what they are doing.
using Sides = std::map<std::string, Ranks>;

constexpr size_t kSidesShown = 4;
constexpr size_t kLongestQuote = 300;

std::vector<int> numbers_of(const Ranks& ranks) {
  std::vector<int> numbers;
  for (const Finding* finding : ranks) numbers.push_back(finding->number());
  std::ranges::sort(numbers);
  return numbers;
}

std::string names_of(const Ranks& ranks) { return name_ranks(numbers_of(ranks)); }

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

std::span<const Collective> collectives_of(const Finding& finding) {
  if (finding.rank->sample && !finding.rank->sample->collectives.empty()) {
    return finding.rank->sample->collectives;
  }
  if (finding.named_collective) return {&*finding.named_collective, 1};
  return {};
}

/// The collective that the rank is stuck in or failed in.
const Collective* awaited_by(const Finding& finding) {
  if (!is_waiting(finding)) return nullptr;
  const auto collectives = collectives_of(finding);
  const auto pending = std::ranges::find_if(collectives, &Collective::pending);
  return pending == collectives.end() ? nullptr : &*pending;
}

/// Equal for PyTorch's "all_reduce" and NCCL's "ALLREDUCE".
std::string plain_name(const Collective& collective) {
  std::string name;
  for (const unsigned char c : collective.name) {
    if (std::isalpha(c)) name += static_cast<char>(std::tolower(c));
  }
  return name;
}

bool is_point_to_point(const Collective& collective) {
  const std::string name = plain_name(collective);
  return name.contains("send") || name.contains("recv") || name == "coalesced";
}

/// What must be the same on every member. Scatters and all-to-alls may differ in their inputs.
std::string call_text(const Collective& collective) {
  const std::string name = plain_name(collective);
  const bool same_inputs = name.starts_with("allreduce") || name.starts_with("reduce") ||
                           name.starts_with("allgather") || name == "broadcast";
  if (!same_inputs || collective.inputs.empty()) return collective.name;
  return fmt::format("{} of {}", collective.name, collective.inputs);
}

std::string position_text(const Collective& collective) {
  return fmt::format("collective {}{}", collective.sequence,
                     collective.group == "0" ? "" : " of group " + collective.group);
}

std::string wait_text(const Finding& finding) {
  const Collective* collective = awaited_by(finding);
  return collective ? fmt::format(" in {} ({})", collective->name, position_text(*collective)) : "";
}

/// The largest first.
std::vector<std::pair<std::string, Ranks>> by_size(const Sides& sides) {
  std::vector<std::pair<std::string, Ranks>> sorted(sides.begin(), sides.end());
  std::ranges::stable_sort(sorted, std::greater(), [](const auto& side) { return side.second.size(); });
  return sorted;
}

/// "ranks 0-1 VERB all_reduce; rank 2 VERB broadcast"
std::string sides_text(const Sides& sides, std::string_view verb) {
  std::vector<std::string> parts;
  for (const auto& [what, ranks] : by_size(sides)) {
    parts.push_back(fmt::format("{} {}{}", names_of(ranks), verb, what));
  }
  return some_of(parts, kSidesShown, "; ");
}

/// The stack at which the rank failed, or else was last seen.
std::string_view place_of(const Finding& finding) {
  if (finding.role == Role::kVictim && !finding.failure->traceback.empty()) return finding.failure->traceback;
  return finding.rank->sample ? std::string_view(finding.rank->sample->stack) : "";
}

Cause blame(Kind kind, const Ranks& ranks, std::string message, Situation situation) {
  Cause cause{.kind = kind,
              .ranks = numbers_of(ranks),
              .message = std::move(message),
              .hint = std::string(hint_for(situation))};
  if (ranks.empty()) return cause;
  const Finding& first = **std::ranges::min_element(ranks, {}, &Finding::number);
  cause.traceback = without_probe(place_of(first));
  add_last_output(cause, *first.rank);
  return cause;
}

/// Blames all but the largest side, or everyone where no side is the largest.
Cause blame_minority(const Sides& sides, std::string message) {
  const auto sorted = by_size(sides);
  const bool has_majority = sorted.size() > 1 && sorted[0].second.size() > sorted[1].second.size();
  Ranks minority;
  for (size_t index = has_majority ? 1 : 0; index < sorted.size(); ++index) {
    minority.insert(minority.end(), sorted[index].second.begin(), sorted[index].second.end());
  }
  return blame(Kind::kCollectiveMismatch, minority, std::move(message), Situation::kMismatch);
}

/// The rank's own error that it has yet to finish handling, or null.
const channel::Exception* error_in_hand(const Finding& finding) {
  const std::optional<channel::Sample>& sample = finding.rank->sample;
  if (!sample || !sample->handling || recognise(sample->handling->message).meaning >= Meaning::kMismatch) {
    return nullptr;
  }
  return &*sample->handling;
}

/// Where only some ranks are handling an exception, as in `finally: barrier()`, that is what parted them.
Cause blame_divergence(const Sides& sides, std::string message) {
  Ranks all;
  for (const auto& [what, ranks] : sides) all.insert(all.end(), ranks.begin(), ranks.end());
  const Ranks raisers = those(all, error_in_hand);
  if (raisers.empty() || raisers.size() == all.size()) return blame_minority(sides, std::move(message));
  const channel::Exception& error = *error_in_hand(*raisers[0]);
  return {.kind = Kind::kException,
          .ranks = numbers_of(raisers),
          .message = shortened(error.message, kLongestMessage),
          .traceback = error.traceback,
          .evidence = {"it is still being handled, and " + message},
          .hint = std::string(hint_for(Situation::kCollectiveInHandler))};
}

/// The port on which the rank looks for the store, if that is what it waits for; else 0.
int64_t dialled_port(const Finding& finding) {
  if (finding.meaning == Meaning::kNoStore && finding.failure) {
    return leading_number(after(after(finding.failure->message, "connect to"), ", ")).value_or(0);
  }
  return finding.role == Role::kRunning && finding.rank->sample ? finding.rank->sample->store_port : 0;
}

/// Without the source path and the advice that Gloo puts around its words.
std::string gist(std::string_view message) {
  message = first_line(message.substr(0, message.find(". This is typically")));
  const size_t path_end = message.find("] ", message.find("gloo/transport"));
  return shortened(path_end == std::string_view::npos ? message : message.substr(path_end + 2),
                   kLongestQuote);
}

/// The product of the numbers in "Float[4, 8]".
double element_count(std::string_view inputs) {
  double count = 1;
  for (std::string_view rest = after(inputs, "[", "]"); !rest.empty(); rest = after(rest, " ")) {
    count *= static_cast<double>(leading_number(rest).value_or(1));
  }
  return count;
}

class Waits {
 public:
  Waits(std::span<const Finding> findings, double waited_seconds) : waited_seconds_(waited_seconds) {
    for (const Finding& finding : findings) all_.push_back(&finding);
    waiters_ = those(all_, is_waiting);
    victims_ = those(all_, [](const Finding& finding) { return finding.role == Role::kVictim; });
    timed_out_ = waited_seconds > 0 || said(Meaning::kTimedOut);
    std::map<std::string_view, const Collective*> furthest_of_group;
    for (const Finding* waiter : waiters_) {
      if (waiter->blamed_rank) blamed_.insert(*waiter->blamed_rank);
      const Collective* collective = awaited_by(*waiter);
      if (!collective || is_point_to_point(*collective)) continue;
      const Collective*& furthest = furthest_of_group[collective->group];
      if (!furthest || furthest->sequence < collective->sequence) furthest = collective;
    }
    for (const auto& [group, awaited] : furthest_of_group) {
      if (awaited->members.empty()) awaited_of_all_.push_back(awaited);
      for (const int member : awaited->members) awaited_of_member_[member].push_back(awaited);
    }
  }

  Cause explain() const {
    for (const auto theory :
         {&Waits::wrong_port, &Waits::mismatch, &Waits::hang, &Waits::early_exit, &Waits::late_arrival,
          &Waits::stuck_together, &Waits::deadlock, &Waits::unmatched_messages}) {
      if (std::optional<Cause> cause = (this->*theory)()) return *std::move(cause);
    }
    return unknown();
  }

 private:
  bool said(Meaning meaning) const {
    return std::ranges::any_of(victims_, [&](const Finding* victim) { return victim->meaning == meaning; });
  }

  /// Whether others wait in a collective that this rank belongs to and has not reached.
  bool is_behind(const Finding& finding) const {
    const auto own = collectives_of(finding);
    const auto lags_in = [&](const Collective* awaited) {
      const auto latest = std::ranges::find(own, awaited->group, &Collective::group);
      return latest == own.end() || latest->sequence < awaited->sequence;
    };
    const auto listed = awaited_of_member_.find(finding.number());
    return std::ranges::any_of(awaited_of_all_, lags_in) ||
           (listed != awaited_of_member_.end() && std::ranges::any_of(listed->second, lags_in));
  }

  /// Of ranks that are not waiting, those that the others need.
  Ranks needed(Ranks ranks) const {
    narrow(ranks, [&](const Finding& finding) { return is_behind(finding); });
    // A message names one missing rank at most, so it cannot clear a rank that is seen not to wait.
    narrow(ranks, [&](const Finding& finding) {
      return finding.rank->sample || blamed_.contains(finding.number());
    });
    return ranks;
  }

  std::string waiters_text(const Ranks& waiters) const {
    Sides places;
    for (const Finding* waiter : waiters) places[wait_text(*waiter)].push_back(waiter);
    return sides_text(places, waited_seconds_ > 0 ? "waited " + duration_text(waited_seconds_) : "waited");
  }

  std::optional<Cause> wrong_port() const {
    const Ranks astray = those(waiters_, [](const Finding& finding) {
      const int64_t port = dialled_port(finding);
      return port != 0 && finding.node->store_port != 0 && port != finding.node->store_port;
    });
    if (astray.empty()) return std::nullopt;
    Cause cause = blame(Kind::kStartFailed, astray,
                        fmt::format("the script changed MASTER_PORT from {} to {}, where no store listens",
                                    astray[0]->node->store_port, dialled_port(*astray[0])),
                        Situation::kWrongPort);
    cause.permanent = true;
    return cause;
  }

  /// Ranks that made different calls at one position of a group's sequence, where someone is stuck.
  std::optional<Cause> mismatch() const {
    std::map<std::pair<std::string_view, int64_t>, Sides> positions;
    for (const Finding* waiter : waiters_) {
      const Collective* awaited = awaited_by(*waiter);
      if (awaited && !is_point_to_point(*awaited)) positions[{awaited->group, awaited->sequence}];
    }
    // A rank that Gloo aborted for the size of a message leaves no sample.
    const Ranks aborted = those(victims_, [](const Finding& victim) {
      return victim.meaning == Meaning::kMismatch && collectives_of(victim).empty();
    });
    for (const Finding* finding : all_) {
      for (const Collective& collective : collectives_of(*finding)) {
        const auto position = positions.find({collective.group, collective.sequence});
        if (position == positions.end() || collective.name.empty() || is_point_to_point(collective)) continue;
        position->second[call_text(collective)].push_back(finding);
      }
    }
    for (auto& [position, sides] : positions) {
      if (!aborted.empty()) place_aborted(sides, aborted);
      if (sides.size() < 2) continue;
      const Collective place{.group = std::string(position.first), .sequence = position.second};
      return blame_divergence(
          sides, fmt::format("{} differs: {}", position_text(place), sides_text(sides, "called ")));
    }
    const Ranks witnesses =
        those(victims_, [](const Finding& victim) { return victim.meaning == Meaning::kMismatch; });
    if (witnesses.empty()) return std::nullopt;
    return blame(Kind::kCollectiveMismatch, witnesses,
                 names_of(witnesses) + " received data that does not fit the collective that it called",
                 Situation::kMismatch);
  }

  /// Gloo aborts a rank that receives more than it has room for, so such ranks had the smallest tensor.
  static void place_aborted(Sides& sides, const Ranks& aborted) {
    const auto smallest =
        std::ranges::min_element(sides, {}, [](const auto& side) { return element_count(side.first); });
    Ranks& side = sides.size() > 1 ? smallest->second : sides["a collective on a smaller tensor"];
    side.insert(side.end(), aborted.begin(), aborted.end());
  }

  std::optional<Cause> hang() const {
    Ranks suspects = those(
        all_, [](const Finding& finding) { return finding.role == Role::kRunning && !is_waiting(finding); });
    const auto suspended = [](const Finding& finding) {
      return std::tolower(finding.rank->process_state) == 't';
    };
    narrow(suspects, suspended);
    if (suspects.empty() || waiters_.empty() || !timed_out_) return std::nullopt;
    suspects = needed(std::move(suspects));
    // Ranks that finished are the better explanation if the ones still running are not needed.
    const auto needed_and = [&](Role role) {
      return !those(all_, [&](const Finding& finding) {
                return finding.role == role && !is_waiting(finding) && is_behind(finding);
              }).empty();
    };
    if (!needed_and(Role::kRunning) && needed_and(Role::kFinished)) return std::nullopt;
    const bool stopped = suspended(*suspects[0]);
    Cause cause = blame(Kind::kHang, suspects,
                        fmt::format("{} for {}{}", waiters_text(waiters_), names_of(suspects),
                                    stopped ? ", which is suspended (SIGSTOP)" : ""),
                        stopped ? Situation::kSuspended : Situation::kHang);
    if (const channel::Exception* error = error_in_hand(*suspects[0])) {
      cause.evidence.insert(cause.evidence.begin(), "it is handling " + gist(error->message));
    }
    if (suspects[0]->rank->process_state == 'D') {
      cause.evidence.insert(cause.evidence.begin(),
                            "it is stuck in the kernel (state D): suspect a disk, a mount or a driver");
    }
    return cause;
  }

  std::optional<Cause> early_exit() const {
    Ranks gone = those(all_, [](const Finding& finding) { return finding.role == Role::kFinished; });
    std::string_view how = "exited with code 0";
    if (gone.empty() && !timed_out_) {
      // Connections closed although nobody has ended: a rank has destroyed its process group.
      gone = those(all_, [&](const Finding& finding) {
        return finding.role == Role::kRunning && finding.rank->sample && !is_waiting(finding) &&
               is_behind(finding);
      });
      how = "left the process group";
      if (gone.size() > victims_.size()) return std::nullopt;
    }
    if (gone.empty() || waiters_.empty()) return std::nullopt;
    narrow(gone, [&](const Finding& finding) { return is_behind(finding); });
    return blame(Kind::kEarlyExit, gone,
                 fmt::format("{} {} while {}", names_of(gone), how, waiters_text(waiters_)),
                 Situation::kEarlyExit);
  }

  /// A rank that wakes after the others have given up fails as they did, but at once.
  std::optional<Cause> late_arrival() const {
    if (!said(Meaning::kTimedOut)) return std::nullopt;
    const auto waited = [](const Finding& finding) {
      const Collective* awaited = awaited_by(finding);
      return awaited ? awaited->seconds : 0;
    };
    double longest = 0;
    for (const Finding* victim : victims_) longest = std::max(longest, waited(*victim));
    const auto is_late = [&](const Finding& finding) {
      return waited(finding) > 0 && waited(finding) < longest / 4;
    };
    const Ranks late = those(waiters_, is_late);
    if (late.empty()) return std::nullopt;
    const Ranks punctual = those(waiters_, [&](const Finding& finding) { return !is_late(finding); });
    return blame(Kind::kHang, late,
                 fmt::format("{} for {}, which came too late", waiters_text(punctual), names_of(late)),
                 Situation::kHang);
  }

  /// A collective that every member has entered, and that still does not end.
  std::optional<Cause> stuck_together() const {
    if (!timed_out_) return std::nullopt;
    std::map<std::pair<std::string_view, int64_t>, Ranks> present;
    for (const Finding* waiter : waiters_) {
      if (const Collective* awaited = awaited_by(*waiter)) {
        present[{awaited->group, awaited->sequence}].push_back(waiter);
      }
    }
    for (const auto& [position, ranks] : present) {
      const std::vector<int>& members = awaited_by(*ranks[0])->members;
      if (ranks.size() < 2 || ranks.size() != (members.empty() ? all_.size() : members.size())) continue;
      Cause cause =
          blame(Kind::kHang, {}, fmt::format("{}, and no rank is missing from it", waiters_text(ranks)),
                Situation::kSameCollective);
      if (ranks[0]->rank->sample) cause.traceback = ranks[0]->rank->sample->stack;
      return cause;
    }
    return std::nullopt;
  }

  /// Every rank waits in a collective, and each of those lacks a rank that waits in another.
  std::optional<Cause> deadlock() const {
    Sides places;
    for (const Finding* finding : all_) {
      if (!awaited_by(*finding) || !finding->rank->sample) return std::nullopt;
      places[wait_text(*finding)].push_back(finding);
    }
    if (places.size() < 2) return std::nullopt;
    return blame_divergence(places, "the ranks wait for each other: " + sides_text(places, "waited"));
  }

  /// Every rank waits, and some in a send or a receive, of which Gloo keeps no record.
  std::optional<Cause> unmatched_messages() const {
    const Ranks messengers = those(waiters_, [](const Finding& finding) {
      const std::string_view stack = place_of(finding);
      return stack.contains(", in recv\n") || stack.contains(", in send\n") || stack.contains(".wait()");
    });
    const bool all_seen =
        std::ranges::all_of(all_, [](const Finding* each) { return each->rank->sample.has_value(); });
    if (!timed_out_ || !all_seen || waiters_.size() < all_.size() || messengers.empty()) return std::nullopt;
    Sides places;
    for (const Finding* waiter : waiters_) {
      const std::vector<std::string> frames = telling_frames(place_of(*waiter), 1);
      places[frames.empty() ? "" : " at " + frames[0]].push_back(waiter);
    }
    return blame(Kind::kHang, messengers, "the ranks wait for each other: " + sides_text(places, "waited"),
                 Situation::kUnmatchedMessages);
  }

  Cause unknown() const {
    Cause cause = blame(Kind::kUnknown, {}, "no rank shows a fault of its own", Situation::kOnlyVictims);
    Sides sayings;
    std::unordered_map<std::string, std::string> first_of_kind;
    for (const Finding* victim : victims_) {
      const std::string words = gist(victim->failure->message);
      sayings[first_of_kind.try_emplace(without_numbers(words), words).first->second].push_back(victim);
    }
    for (const auto& [words, ranks] : by_size(sayings)) {
      if (cause.evidence.size() < kSidesShown) {
        cause.evidence.push_back(fmt::format("{}: {}", names_of(ranks), words));
      }
    }
    if (!waiters_.empty()) cause.evidence.push_back(waiters_text(waiters_));
    const Ranks silent = those(
        all_, [](const Finding& finding) { return finding.role == Role::kRunning && !is_waiting(finding); });
    if (!silent.empty()) cause.evidence.push_back(fmt::format("{} kept running", names_of(silent)));
    if (!victims_.empty()) {
      cause.message += ": " + by_size(sayings)[0].first;
      cause.traceback = victims_[0]->failure->traceback;
      cause.exit_code = victims_[0]->failure->exit_code;
    }
    return cause;
  }

  double waited_seconds_;
  Ranks all_;
  Ranks waiters_;
  Ranks victims_;
  bool timed_out_;
  std::set<int> blamed_;  ///< Named in victims' messages.
  // In each group, the latest collective that someone waits in.
  std::vector<const Collective*> awaited_of_all_;
  std::unordered_map<int, std::vector<const Collective*>> awaited_of_member_;
};

}  // namespace

bool is_waiting(const Finding& finding) {
  if (finding.role != Role::kRunning) return finding.role == Role::kVictim;
  if (std::tolower(finding.rank->process_state) == 't') return false;
  const std::optional<channel::Sample>& sample = finding.rank->sample;
  if (!sample) return finding.meaning >= Meaning::kTimedOut;
  return sample->waiting || std::ranges::any_of(sample->collectives, &Collective::pending) ||
         (finding.meaning >= Meaning::kTimedOut && !finding.failure) || finding.named_collective;
}

Cause explain_waits(std::span<const Finding> findings, double waited_seconds) {
  return Waits(findings, waited_seconds).explain();
}

}  // namespace dtrain::report
