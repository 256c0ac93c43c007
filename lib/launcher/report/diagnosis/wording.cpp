#include "dtrain/launcher/report/diagnosis/wording.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/report/diagnosis/strings.hpp"

namespace dtrain::report {
namespace {

constexpr size_t kRangesShown = 8;
constexpr size_t kHostsInHeadline = 2;
constexpr size_t kLongestHeadline = 200;

std::string_view verb_phrase(const Cause& cause) {
  const bool one = cause.ranks.size() <= 1;
  switch (cause.kind) {
    case Kind::kException:
      return cause.permanent ? "cannot go on" : "raised an exception";
    case Kind::kSignal:
      return one ? "was killed by a signal" : "were killed by a signal";
    case Kind::kOutOfMemory:
      return "ran out of memory";
    case Kind::kEarlyExit:
      return "finished too early";
    case Kind::kHang:
      return "hung";
    case Kind::kCollectiveMismatch:
      return one ? "called a different collective" : "called different collectives";
    case Kind::kNodeLost:
      return one ? "was lost" : "were lost";
    case Kind::kPreempted:
      return one ? "was preempted" : "were preempted";
    case Kind::kStartFailed:
      return "could not start";
    case Kind::kHardware:
      return "had a hardware fault";
    case Kind::kExitCode:
    case Kind::kUnknown:
      break;
  }
  return "failed";
}

/// "rank 2 on gpu-07 (GPU 2, pid 4121)", or as much of it as is known.
std::string subject(const Cause& cause, const std::vector<NodeEvidence>& nodes, bool with_process) {
  if (cause.ranks.empty()) return cause.kind == Kind::kHang ? "the whole job" : "a worker";
  std::vector<std::string_view> hosts;
  std::vector<std::string> process;
  size_t placed = 0;
  for (const NodeEvidence& node : nodes) {
    for (const RankEvidence& rank : node.ranks) {
      if (node.host.empty() || !std::ranges::binary_search(cause.ranks, rank.rank)) continue;
      ++placed;
      if (!std::ranges::contains(hosts, node.host)) hosts.emplace_back(node.host);
      if (!rank.gpu.empty()) process.push_back("GPU " + rank.gpu);
      if (rank.pid != 0) process.push_back(fmt::format("pid {}", rank.pid));
    }
  }
  std::string text = name_ranks(cause.ranks);
  if (placed < cause.ranks.size()) return text;
  text += hosts.size() > kHostsInHeadline ? fmt::format(" on {} hosts", hosts.size())
                                          : fmt::format(" on {}", fmt::join(hosts, " and "));
  if (with_process && placed == 1 && !process.empty()) text += fmt::format(" ({})", fmt::join(process, ", "));
  return text;
}

}  // namespace

std::string title_of(const Cause& cause, const std::vector<NodeEvidence>& nodes) {
  if (cause.kind == Kind::kUnknown && cause.ranks.empty()) return "unknown";
  return printable(fmt::format("{} {}", subject(cause, nodes, /*with_process=*/true), verb_phrase(cause)));
}

Kind kind_in_title(std::string_view title) {
  if (title == "unknown") return Kind::kUnknown;
  for (auto kind = static_cast<int>(Kind::kHardware); kind > 0; --kind) {
    for (const size_t ranks : {1, 2}) {
      const Cause cause{
          .kind = static_cast<Kind>(kind), .ranks = std::vector<int>(ranks), .permanent = ranks > 1};
      if (title.ends_with(verb_phrase(cause))) return cause.kind;
    }
  }
  return Kind::kUnknown;
}

std::string headline(const Cause& cause, const std::vector<NodeEvidence>& nodes) {
  const std::string message = shortened(first_line(cause.message), kLongestHeadline);
  const std::string who = subject(cause, nodes, /*with_process=*/false);
  for (const auto& [kind, verb] : kHeadlineVerbs) {
    if (cause.kind == kind && !cause.permanent) return printable(fmt::format("{}{}{}", who, verb, message));
  }
  const bool stands_alone = cause.kind == Kind::kUnknown || cause.kind == Kind::kEarlyExit ||
                            cause.kind == Kind::kNodeLost || cause.kind == Kind::kHardware;
  return printable(stands_alone ? message : fmt::format("{} {}: {}", who, verb_phrase(cause), message));
}

std::string describe(const GpuFigures& gpu) {
  if (!gpu.failure.empty()) return fmt::format("GPU {} {}", gpu.index, gpu.failure);
  std::vector<std::string> parts;
  if (gpu.use_percent) parts.push_back(fmt::format("{}% in use", *gpu.use_percent));
  parts.push_back(fmt::format("{} of {}", bytes_text(gpu.memory_used_bytes), bytes_text(gpu.memory_bytes)));
  if (gpu.celsius) parts.push_back(fmt::format("{} C", *gpu.celsius));
  if (!gpu.throttled_by.empty()) parts.push_back("slowed by " + gpu.throttled_by);
  parts.append_range(gpu.others);
  return fmt::format("GPU {} ({}): {}", gpu.index, gpu.name, fmt::join(parts, ", "));
}

std::string name_ranks(const std::vector<int>& ranks) {
  std::vector<int> sorted = ranks;
  std::ranges::sort(sorted);
  // A saved log may not say whose traceback it holds. Such workers have numbers below 0.
  std::erase_if(sorted, [](int rank) { return rank < 0; });
  if (sorted.empty()) return ranks.size() == 1 ? "a worker" : fmt::format("{} workers", ranks.size());
  std::vector<std::string> ranges;
  size_t begin = 0;
  for (size_t end = 1; begin < sorted.size() && ranges.size() < kRangesShown; begin = end++) {
    while (end < sorted.size() && sorted[end] - sorted[end - 1] <= 1) ++end;
    ranges.push_back(end - begin == 1 ? fmt::format("{}", sorted[begin])
                                      : fmt::format("{}-{}", sorted[begin], sorted[end - 1]));
  }
  const std::string rest = begin < sorted.size() ? fmt::format(" and {} more", sorted.size() - begin) : "";
  return fmt::format("rank{} {}{}", sorted.size() == 1 ? "" : "s", fmt::join(ranges, ", "), rest);
}

std::string printable_line(std::string_view text) {
  std::string line = printable(text);
  std::ranges::replace_if(line, [](char c) { return c == '\n' || c == '\t'; }, ' ');
  return line;
}

std::string printable(std::string_view text) {
  std::string result;
  result.reserve(text.size());
  while (!text.empty()) {
    const auto byte = static_cast<unsigned char>(text[0]);
    size_t length = std::max<size_t>(1, escape_length(text));
    if (length > 1 || text.starts_with("\r\n")) {
      // Dropped.
    } else if (byte == 0xC2 && text.size() > 1 && (static_cast<unsigned char>(text[1]) & 0xE0U) == 0x80) {
      // Terminals obey U+0080 to U+009F too.
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[1]));
      length = 2;
    } else if ((byte < ' ' && byte != '\n' && byte != '\t') || byte == 0x7F) {
      result += fmt::format("\\x{:02x}", byte);
    } else {
      result += text[0];
    }
    text.remove_prefix(length);
  }
  return result;
}

}  // namespace dtrain::report
