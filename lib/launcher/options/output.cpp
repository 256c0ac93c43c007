#include "dtrain/common/text.hpp"
#include "dtrain/launcher/options/settings.hpp"

namespace dtrain::options {
namespace {

StreamChoice read_streams(const CommandLine& line, std::string_view flag) {
  const auto number = [&](std::string_view text, unsigned highest) {
    const auto value = parse_number<unsigned>(text);
    if (!value || *value > highest) {
      throw line.error(flag, "give 0 (none), 1 (stdout), 2 (stderr) or 3 (both), or a list such as 0:1,1:3");
    }
    return static_cast<int>(*value);
  };
  constexpr unsigned kBoth = kStdout | kStderr;
  const std::string text = line.text(flag, "0");
  if (!text.contains(':')) return {.for_all = number(text, kBoth)};
  StreamChoice choice;
  for (const std::string_view entry : split(text, ',')) {
    const auto parts = split_once(entry, ':').value_or(std::pair<std::string_view, std::string_view>());
    choice.by_local_rank[number(parts.first, 1U << 20U)] = number(parts.second, kBoth);
  }
  return choice;
}

/// Splits at commas; two in a row stand for one.
std::vector<std::string> read_filters(std::string_view text) {
  std::vector<std::string> filters(1);
  for (; !text.empty(); text.remove_prefix(text.starts_with(",,") ? 2 : 1)) {
    if (text.starts_with(',') && !text.starts_with(",,")) {
      filters.emplace_back();
    } else {
      filters.back() += text.front();
    }
  }
  std::erase(filters, "");
  return filters;
}

}  // namespace

bool StreamChoice::includes(int local_rank, StreamBit stream) const {
  const auto own = by_local_rank.find(local_rank);
  return ((own == by_local_rank.end() ? for_all : own->second) & stream) != 0;
}

Output read_output(const CommandLine& line, const os::Environment& environment) {
  if (line.text("logs-specs", "default") != "default") {
    throw line.error("logs-specs", "dtrain loads no Python plug-ins. Use --log-dir, --redirects and --tee.");
  }
  Output output{.log_dir = line.text("log-dir"),
                .redirects = read_streams(line, "redirects"),
                .tee = read_streams(line, "tee"),
                .prefix_template = line.text("log-line-prefix-template"),
                .filters = {{kStdout, read_filters(line.text("duplicate-stdout-filters"))},
                            {kStderr, read_filters(line.text("duplicate-stderr-filters"))}},
                .report_copy = line.text("report"),
                .print_events = line.text("event-log-handler") == "console"};
  if (output.log_dir == "/dev/null") output.redirects = output.tee = {};
  if (output.prefix_template.empty()) {
    output.prefix_template = os::lookup(environment, "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
                                 .value_or("[${role_name}${local_rank}]:");
  }
  const std::string shown = line.text("local-ranks-filter");
  for (const std::string_view entry : split(shown, ',')) {
    const auto rank = parse_number<int>(entry);
    if (!rank) throw line.error("local-ranks-filter", "give local ranks, such as 0,2");
    output.shown_ranks.insert(*rank);
  }
  return output;
}

}  // namespace dtrain::options
