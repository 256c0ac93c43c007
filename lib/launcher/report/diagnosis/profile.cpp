#include "dtrain/launcher/report/diagnosis/profile.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>
#include <tuple>

#include <fmt/format.h>

#include "dtrain/launcher/report/diagnosis/traceback.hpp"

namespace dtrain::report {
namespace {

/// Of the largest excess, which is usually that of the outermost frame, and holds the noise of all the
/// others.
constexpr double kMuchOfExcess = 0.3;
constexpr double kLeastExcess = 0.02;
/// In standard errors. A line that holds most of a step differs by some percent by chance.
constexpr double kLeastErrors = 3;
constexpr double kDistinctFactor = 4;

void add_work_shares(WorkShares& shares, const channel::Profile& profile, double weight) {
  const auto texts = profile.frames | std::views::transform(frame_text) | std::ranges::to<std::vector>();
  for (const channel::Profile::Stack& stack : profile.stacks) {
    if (stack.waiting) continue;
    std::set<std::string_view> counted;  // A module's call recurs in the modules within it.
    for (const size_t frame : stack.frames) {
      if (!counted.insert(texts[frame]).second) continue;
      shares[texts[frame]] +=
          weight * static_cast<double>(stack.samples) / static_cast<double>(profile.samples);
    }
  }
}

}  // namespace

bool is_sound(const channel::Profile& profile) {
  return profile.samples > 0 &&
         std::ranges::all_of(profile.stacks, [&](const channel::Profile::Stack& stack) {
           return stack.samples > 0 && stack.samples <= profile.samples &&
                  std::ranges::all_of(stack.frames,
                                      [&](size_t frame) { return frame < profile.frames.size(); });
         });
}

std::string frame_text(const channel::Frame& frame) {
  if (frame.file.empty()) return frame.function;
  return fmt::format("{}:{} in {}", frame.file.substr(frame.file.rfind('/') + 1), frame.line, frame.function);
}

const channel::Frame* relevant_frame(const channel::Profile& profile, const channel::Profile::Stack& stack) {
  for (const size_t frame : std::views::reverse(stack.frames)) {
    if (!is_library_file(profile.frames[frame].file)) return &profile.frames[frame];
  }
  return stack.frames.empty() ? nullptr : &profile.frames[stack.frames.back()];
}

WorkShares mean_work_shares(std::span<const RankProfile> ranks) {
  WorkShares shares;
  for (const RankProfile& rank : ranks) {
    add_work_shares(shares, rank.profile, 1 / static_cast<double>(ranks.size()));
  }
  return shares;
}

ExtraWork find_extra_work(const channel::Profile& slow, const WorkShares& peers) {
  WorkShares excess;
  add_work_shares(excess, slow, 1);
  double most = 0;
  for (auto& [text, share] : excess) {
    const double theirs = peers.contains(text) ? peers.at(text) : 0;
    const double variance = (share * (1 - share) + theirs * (1 - theirs)) / static_cast<double>(slow.samples);
    share = share - theirs < kLeastErrors * std::sqrt(std::max(variance, 0.0)) ? 0 : share - theirs;
    most = std::max(most, share);
  }
  if (most < kLeastExcess) return {};

  // The best so far: whether it is the user's own, its depth, its excess, and its text.
  std::tuple<bool, size_t, double, std::string> best;
  for (const channel::Profile::Stack& stack : slow.stacks) {
    for (size_t depth = 0; depth < stack.frames.size() && !stack.waiting; ++depth) {
      const channel::Frame& frame = slow.frames[stack.frames[depth]];
      std::string text = frame_text(frame);
      const double share = excess.at(text);
      if (share < kMuchOfExcess * most) continue;
      best = std::max(best, {!is_library_file(frame.file), depth, share, std::move(text)});
    }
  }
  const auto& [is_own, depth, share, text] = best;
  return {text, share, is_own && (!peers.contains(text) || peers.at(text) < share / kDistinctFactor)};
}

}  // namespace dtrain::report
