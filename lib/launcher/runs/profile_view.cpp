#include <algorithm>
#include <functional>
#include <map>
#include <ranges>
#include <set>

#include "dtrain/common/json.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/report/diagnosis/wording.hpp"
#include "dtrain/launcher/runs/table.hpp"
#include "dtrain/launcher/runs/views.hpp"

namespace dtrain::runs {
namespace {

using report::RankProfile;
/// Shares of time, by the words for where it went.
using Shares = std::map<std::string, double>;

constexpr const char* kWaiting = "waiting for other ranks";
constexpr double kLeastShownShare = 0.02;
constexpr size_t kMostShownLines = 12;
constexpr size_t kMostShownParts = 4;
constexpr double kLeastDifference = 0.05;

double share_of(const channel::Profile& profile, const channel::Profile::Stack& stack) {
  return static_cast<double>(stack.samples) / static_cast<double>(profile.samples);
}

std::string line_of(const channel::Profile& profile, const channel::Profile::Stack& stack) {
  const channel::Frame* frame = report::relevant_frame(profile, stack);
  return frame != nullptr ? report::frame_text(*frame) : "outside Python";
}

std::vector<std::pair<std::string, double>> largest(const Shares& shares, size_t most) {
  std::vector<std::pair<std::string, double>> sorted(std::from_range, shares);
  std::ranges::stable_sort(sorted, std::greater(), [](const auto& each) { return each.second; });
  std::erase_if(sorted, [](const auto& each) { return each.second < kLeastShownShare; });
  sorted.resize(std::min(sorted.size(), most));
  return sorted;
}

/// By the user's line, and below that by the innermost frame.
std::string time_text(const std::vector<RankProfile>& ranks) {
  Shares lines;
  std::map<std::string, Shares> parts;
  for (const RankProfile& rank : ranks) {
    for (const channel::Profile::Stack& stack : rank.profile.stacks) {
      const double share = share_of(rank.profile, stack) / static_cast<double>(ranks.size());
      const std::string line = line_of(rank.profile, stack);
      lines[line] += share;
      if (stack.frames.empty()) continue;
      const std::string part =
          stack.waiting ? kWaiting : report::frame_text(rank.profile.frames[stack.frames.back()]);
      if (part != line) parts[line][part] += share;
    }
  }
  std::string text;
  for (const auto& [line, share] : largest(lines, kMostShownLines)) {
    text += fmt::format("  {:>4}  {}\n", percent_text(share), line);
    for (const auto& [part, inner] : largest(parts[line], kMostShownParts)) {
      text += fmt::format("        {:>4}  {}\n", percent_text(inner), part);
    }
  }
  return text;
}

/// Each place at which some ranks spend more than the median one.
std::string differences_text(const std::vector<RankProfile>& ranks) {
  std::map<std::string, std::vector<double>> by_place;
  for (const auto& [index, rank] : std::views::enumerate(ranks)) {
    for (const channel::Profile::Stack& stack : rank.profile.stacks) {
      auto& shares =
          by_place.try_emplace(stack.waiting ? kWaiting : line_of(rank.profile, stack), ranks.size())
              .first->second;
      shares[index] += share_of(rank.profile, stack);
    }
  }
  std::multimap<double, std::string, std::greater<>> found;
  for (const auto& [place, shares] : by_place) {
    // It is the rank that waits less which is of interest.
    const double sign = place == kWaiting ? -1 : 1;
    std::vector<double> sorted = shares;
    std::ranges::sort(sorted, {}, [sign](double share) { return sign * share; });
    const double usual = sorted[(sorted.size() - 1) / 2];
    std::vector<int> odd;
    for (size_t index = 0; index < ranks.size(); ++index) {
      if (sign * (shares[index] - usual) >= kLeastDifference) odd.push_back(ranks[index].rank);
    }
    if (odd.empty()) continue;
    const char* bound = sign > 0 ? "up to " : "down to ";
    found.emplace(
        sign * (sorted.back() - usual),
        fmt::format("  {}: {}{} {}{}, against {}\n", report::name_ranks(odd), odd.size() == 1 ? "" : bound,
                    percent_text(sorted.back()), sign > 0 ? "at " : "", place, percent_text(usual)));
  }
  std::string text;
  for (const std::string& line : found | std::views::values | std::views::take(kMostShownLines)) text += line;
  return text.empty() ? fmt::format("  nowhere by {} of their time\n", percent_text(kLeastDifference)) : text;
}

}  // namespace

std::string show_profile(const std::vector<RankProfile>& ranks, double seconds) {
  std::string text = fmt::format("Where the time goes, over {} and {}\n{}", counted(ranks.size(), "rank"),
                                 duration_text(seconds), time_text(ranks));
  if (ranks.size() > 1) text += "\nWhere ranks differ\n" + differences_text(ranks);
  return report::printable(text);
}

std::string speedscope_file(const Run& run, const std::vector<RankProfile>& ranks, double seconds) {
  nlohmann::json frames{{{"name", kWaiting}}};
  std::map<std::tuple<std::string_view, int, std::string_view>, size_t> numbers;
  nlohmann::json profiles = nlohmann::json::array();
  for (const RankProfile& rank : ranks) {
    std::vector<std::vector<size_t>> samples;
    std::vector<double> weights;
    for (const channel::Profile::Stack& stack : rank.profile.stacks) {
      std::vector<size_t>& sample = samples.emplace_back();
      for (const size_t index : stack.frames) {
        const channel::Frame& frame = rank.profile.frames[index];
        const auto [number, is_new] =
            numbers.try_emplace({frame.file, frame.line, frame.function}, frames.size());
        if (is_new) {
          frames.push_back({{"name", report::frame_text(frame)}, {"file", frame.file}, {"line", frame.line}});
        }
        sample.push_back(number->second);
      }
      if (stack.waiting) sample.push_back(0);
      weights.push_back(seconds * share_of(rank.profile, stack));
    }
    profiles.push_back({{"type", "sampled"},
                        {"name", fmt::format("rank {} on {}", rank.rank, rank.host)},
                        {"unit", "seconds"},
                        {"startValue", 0},
                        {"endValue", seconds},
                        {"samples", samples},
                        {"weights", weights}});
  }
  return dump_json(nlohmann::json{{"$schema", "https://www.speedscope.app/file-format-schema.json"},
                                  {"name", run.title()},
                                  {"exporter", "dtrain"},
                                  {"shared", {{"frames", std::move(frames)}}},
                                  {"profiles", std::move(profiles)}});
}

}  // namespace dtrain::runs
