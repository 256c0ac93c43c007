#include "waits.hpp"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <functional>
#include <map>
#include <ranges>
#include <set>
#include <unordered_map>

#include <fmt/format.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/report/diagnosis/strings.hpp"
#include "dtrain/launcher/report/diagnosis/traceback.hpp"
#include "dtrain/launcher/report/diagnosis/wording.hpp"
#include "wait_causes.hpp"

namespace dtrain::report {
namespace {

constexpr size_t kMostAborted = 1024;

/// The port on which the rank looks for the store, if that is what it waits for; else 0.
int64_t dialled_port(const Finding& finding) {
  if (finding.meaning == Meaning::kNoStore && finding.failure) {
    return leading_number(after(after(finding.failure->message, "connect to"), ", ")).value_or(0);
  }
  return finding.role == Role::kRunning && finding.rank->sample ? finding.rank->sample->store_port : 0;
}

/// The product of the numbers in "Float[4, 8]".
double element_count(std::string_view inputs) {
  double count = 1;
  for (std::string_view rest = after(inputs, "[", "]"); !rest.empty(); rest = after(rest, " ")) {
    count *= static_cast<double>(leading_number(rest).value_or(1));
  }
  return count;
}

/// How far the piece of data that Gloo aborted a rank for is from one that this collective sends, as a ratio.
double size_ratio(const Finding& aborted, const Collective& collective, size_t members) {
  const auto piece =
      static_cast<double>(leading_number(after(aborted.failure->message, "op.nbytes. ")).value_or(0));
  const double bytes = element_count(collective.inputs) * sizeof(float);
  double least = INFINITY;
  for (const size_t pieces : {size_t{1}, size_t{2}, members, 2 * members}) {
    least = std::min(least, std::abs(std::log((piece + 1) / (bytes / static_cast<double>(pieces) + 1))));
  }
  return least;
}

class Waits {
 public:
  Waits(std::span<const Finding> findings, const Evidence& evidence)
      : waited_seconds_(evidence.waited_seconds),
        stalled_(evidence.stalled),
        graph_(findings),
        deadlock_(graph_.deadlock()) {
    for (const Finding& finding : findings) all_.push_back(&finding);
    waiters_ = those(all_, is_waiting);
    victims_ = those(all_, [](const Finding& finding) { return finding.role == Role::kVictim; });
    timed_out_ = waited_seconds_ > 0 || said(Meaning::kTimedOut);
    for (const Finding* waiter : waiters_) {
      if (waiter->blamed_rank) blamed_.insert(*waiter->blamed_rank);
    }
  }

  Cause explain() const {
    for (const auto theory :
         {&Waits::wrong_port, &Waits::mismatch, &Waits::hang, &Waits::early_exit, &Waits::late_arrival,
          &Waits::skipped_group, &Waits::deadlock, &Waits::stuck_together, &Waits::different_places,
          &Waits::unmatched_messages, &Waits::stall}) {
      if (std::optional<Cause> cause = (this->*theory)()) return *std::move(cause);
    }
    return unknown();
  }

 private:
  bool said(Meaning meaning) const {
    return std::ranges::any_of(victims_, [&](const Finding* victim) { return victim->meaning == meaning; });
  }

  bool is_behind(const Finding& finding) const { return graph_.is_needed(finding); }

  /// Whether ranks wait for each other, so that those which none waits for explain nothing.
  bool are_bystanders(const Ranks& ranks) const {
    return !deadlock_.empty() &&
           std::ranges::none_of(ranks, [&](const Finding* rank) { return is_behind(*rank); });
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
    return sides_text(sides_of(waiters, wait_text),
                      waited_seconds_ > 0 ? "waited " + duration_text(waited_seconds_) : "waited");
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
    struct Position {
      const Collective* collective;
      Sides sides;
      Ranks aborted;
    };
    std::map<std::pair<std::string_view, int64_t>, Position> positions;
    for (const Finding* waiter : waiters_) {
      const Collective* awaited = awaited_by(*waiter);
      if (awaited && !is_point_to_point(*awaited)) {
        positions.try_emplace({awaited->group, awaited->sequence}, awaited);
      }
    }
    for (const Finding* finding : all_) {
      for (const Collective& collective : collectives_of(*finding)) {
        const auto position = positions.find({collective.group, collective.sequence});
        if (position == positions.end() || collective.name.empty() || is_point_to_point(collective)) continue;
        position->second.sides[call_text(collective)].push_back(finding);
      }
    }
    // A rank that Gloo aborted for the size of a message leaves no sample, and may belong to several groups.
    const Ranks aborted = those(victims_, [](const Finding& victim) {
      return victim.meaning == Meaning::kMismatch && collectives_of(victim).empty();
    });
    for (const Finding* rank : aborted | std::views::take(positions.empty() ? 0 : kMostAborted)) {
      const auto distance = [&](const auto& entry) {
        const Collective& collective = *entry.second.collective;
        if (collective.members.empty()) return size_ratio(*rank, collective, all_.size());
        return std::ranges::binary_search(collective.members, rank->number())
                   ? size_ratio(*rank, collective, collective.members.size())
                   : INFINITY;
      };
      const auto nearest = std::ranges::min_element(positions, {}, distance);
      if (std::isfinite(distance(*nearest))) nearest->second.aborted.push_back(rank);
    }
    for (auto& [key, position] : positions) {
      if (!position.aborted.empty()) place_aborted(position.sides, position.aborted);
      if (position.sides.size() < 2) continue;
      return blame_divergence(position.sides,
                              fmt::format("{} differs: {}", position_text(*position.collective),
                                          sides_text(position.sides, "called ")));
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
    if (suspects.empty() || waiters_.empty() || !timed_out_ || are_bystanders(suspects)) return std::nullopt;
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
    explain_busy(cause, *suspects[0]);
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
    if (gone.empty() || waiters_.empty() || are_bystanders(gone)) return std::nullopt;
    narrow(gone, [&](const Finding& finding) { return is_behind(finding); });
    if (std::optional<Cause> cause = one_too_many(gone)) return cause;
    return blame(Kind::kEarlyExit, gone,
                 fmt::format("{} {} while {}", names_of(gone), how, waiters_text(waiters_)),
                 Situation::kEarlyExit);
  }

  /// In a group of a mesh, those that wait for ranks that have finished may have made one call too many.
  std::optional<Cause> one_too_many(const Ranks& gone) const {
    const auto is_gone = [&](int rank) { return std::ranges::contains(gone, rank, &Finding::number); };
    const Ranks direct = those(waiters_, [&](const Finding& waiter) {
      const Collective* awaited = awaited_by(waiter);
      return awaited != nullptr && gone.size() <= kMostAborted &&
             std::ranges::any_of(awaited->members, is_gone);
    });
    if (direct.empty() || direct.size() > gone.size() || sides_of(direct, wait_text).size() > 1) {
      return std::nullopt;
    }
    const Collective& collective = *awaited_by(*direct[0]);
    const Sides sides{{"called " + call_text(collective), direct}, {"finished without it", gone}};
    return blame_minority(sides,
                          fmt::format("{} differs: {}", position_text(collective), sides_text(sides, "")));
  }

  /// Every rank must call new_group, also for a group that it is not in.
  std::optional<Cause> skipped_group() const {
    const auto makes_group = [](const Finding& finding) {
      return place_of(finding).contains(", in new_group\n");
    };
    const Ranks makers = those(waiters_, makes_group);
    const Ranks others = those(waiters_, std::not_fn(makes_group));
    if (makers.empty() || others.empty() || !timed_out_) return std::nullopt;
    const Sides sides{{" in new_group", makers}, {wait_text(*others[0]), others}};
    Sides places = sides_of(others, wait_text);
    places[" in new_group"] = makers;
    Cause cause = blame_minority(sides, "the ranks wait for each other: " + sides_text(places, "waited"));
    cause.hint = hint_for(Situation::kSkippedGroup);
    return cause;
  }

  std::optional<Cause> deadlock() const {
    if (deadlock_.empty()) return std::nullopt;
    const Sides places = sides_of(deadlock_, wait_text);
    std::string message = "the ranks wait for each other: " + sides_text(places, "waited");
    const Ranks origin = graph_.origin_of(deadlock_);
    if (origin.empty() || !those(deadlock_, error_in_hand).empty()) {
      return blame_divergence(places, std::move(message));
    }
    const bool in_message = !those(origin, peer_of).empty();
    Cause cause = blame(in_message ? Kind::kHang : Kind::kCollectiveMismatch, origin, std::move(message),
                        in_message ? Situation::kUnmatchedMessages : Situation::kMismatch);
    add_lines(cause, places);
    return cause;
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

  /// Every rank waits in a collective, and not all in the same, where the groups' members are not known.
  std::optional<Cause> different_places() const {
    if (those(all_, awaited_by).size() < all_.size()) return std::nullopt;
    const Sides places = sides_of(all_, wait_text);
    if (places.size() < 2) return std::nullopt;
    return blame_divergence(places, "the ranks wait for each other: " + sides_text(places, "waited"));
  }

  /// Every rank waits, and some in a send or a receive, of which Gloo keeps no record.
  std::optional<Cause> unmatched_messages() const {
    const Ranks messengers =
        those(waiters_, [](const Finding& finding) { return !message_text(finding).empty(); });
    const bool all_seen =
        std::ranges::all_of(all_, [](const Finding* each) { return each->rank->sample.has_value(); });
    if (!timed_out_ || !all_seen || waiters_.size() < all_.size() || messengers.empty()) return std::nullopt;
    const Sides places = sides_of(waiters_, [](const Finding& finding) {
      return (awaited_by(finding) ? wait_text(finding) : message_text(finding)) + line_of(finding);
    });
    Cause cause =
        blame(Kind::kHang, messengers, "the ranks wait for each other: " + sides_text(places, "waited"),
              Situation::kUnmatchedMessages);
    cause.evidence.insert(
        cause.evidence.begin(),
        "either that message is one too many, or its peer, which is not known, skipped its side");
    return cause;
  }

  std::optional<Cause> stall() const {
    const Ranks running = those(all_, [](const Finding& finding) { return finding.role == Role::kRunning; });
    if (!stalled_ || running.empty()) return std::nullopt;
    Cause cause =
        blame(Kind::kHang, running,
              fmt::format("no rank has stepped, communicated or printed for {}: {}",
                          duration_text(waited_seconds_), sides_text(sides_of(running, line_of), "stood")),
              Situation::kStall);
    explain_busy(cause, *running[0]);
    return cause;
  }

  Cause unknown() const {
    Cause cause = blame(Kind::kUnknown, {}, "no rank shows a fault of its own", Situation::kOnlyVictims);
    Sides sayings;
    std::unordered_map<std::string, std::string> first_of_kind;
    for (const Finding* victim : victims_) {
      const std::string words = short_message(victim->failure->message);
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
  bool stalled_;
  WaitGraph graph_;
  Ranks deadlock_;
  Ranks all_;
  Ranks waiters_;
  Ranks victims_;
  bool timed_out_;
  std::set<int> blamed_;  ///< Named in victims' messages.
};

}  // namespace

Cause explain_waits(std::span<const Finding> findings, const Evidence& evidence) {
  return Waits(findings, evidence).explain();
}

}  // namespace dtrain::report
