#include "dtrain/launcher/report/diagnosis/traceback.hpp"

#include <algorithm>
#include <cctype>
#include <utility>

#include <fmt/format.h>

#include "dtrain/launcher/report/diagnosis/strings.hpp"

namespace dtrain::report {
namespace {

/// A traceback with more lines than this after it was handled, and the program went on.
constexpr size_t kLinesAfterLastWords = 12;

bool indented(std::string_view line) { return line.starts_with(' ') || line.starts_with('\t'); }

/// Where the chain of tracebacks that ends with the one at `header` begins.
size_t start_of_chain(std::string_view output, size_t header) {
  while (true) {
    const size_t line_start = output.rfind('\n', header) + 1;
    const std::string_view before = output.substr(0, line_start);
    const bool linked = std::ranges::any_of(last_lines(before, 2), [](std::string_view line) {
      return links_tracebacks(without_rank_prefix(line));
    });
    const size_t earlier = linked ? before.rfind(kTracebackHeader) : kNowhere;
    if (earlier == kNowhere) return header;
    header = earlier;
  }
}

/// Of faulthandler's dump of every thread, the one that crashed, or else the main one, which comes last.
std::string_view main_thread(std::string_view stack) {
  size_t begin = stack.starts_with("Fatal ") ? stack.find("Current thread 0x") : kNowhere;
  if (begin == kNowhere) begin = stack.rfind("hread 0x");
  if (begin == kNowhere) return stack;
  stack.remove_prefix(begin);
  return stack.substr(0, stack.find("\n\n"));
}

struct Frame {
  std::string text;
  bool library;
};

std::vector<Frame> python_frames(std::string_view stack) {
  const bool innermost_first = stack.contains("most recent call first");
  const size_t last_of_chain = stack.rfind(fmt::format("\n{}", kTracebackHeader));
  if (last_of_chain != kNowhere) stack.remove_prefix(last_of_chain);
  std::vector<Frame> frames;
  for (const std::string_view line : lines_of(innermost_first ? main_thread(stack) : stack)) {
    const std::string_view path = after(line, "File \"", "\"");
    const std::optional<int64_t> number = leading_number(after(line, "\", line "));
    if (path.empty() || !number) continue;
    const std::string_view function = after(after(line, "\", line "), " in ");
    frames.push_back({fmt::format("{}:{}{}{}", path.substr(path.rfind('/') + 1), *number,
                                  function.empty() ? "" : " in ", function),
                      is_library_file(path)});
  }
  if (innermost_first) std::ranges::reverse(frames);
  return frames;
}

}  // namespace

bool is_library_file(std::string_view path) {
  return path.contains("-packages/") || path.contains("/lib/python") || path.contains("/dtrain/probe/") ||
         path.starts_with("<frozen");
}

bool links_tracebacks(std::string_view line) {
  return line.starts_with("During handling of the above exception") ||
         line.starts_with("The above exception was the direct cause");
}

bool names_exception(std::string_view line) {
  const std::string_view name = line.substr(0, line.find(':'));
  const auto in_name = [](unsigned char c) {
    return std::isalnum(c) || std::string_view("_.<>").contains(c);
  };
  if (name.empty() || is_digit(name[0]) || !std::ranges::all_of(name, in_name)) return false;
  const std::string_view type = name.substr(name.rfind('.') + 1);
  const auto lower = [](unsigned char c) { return std::islower(c); };
  // Either CamelCase, or qualified as socket.timeout is. That leaves out "INFO:" and "loss:".
  return std::ranges::any_of(type, lower) && (type.size() < name.size() || !lower(type[0]));
}

std::string_view without_rank_prefix(std::string_view line) {
  std::string_view rest = line;
  if (!skip(rest, "[rank")) return line;
  while (!rest.empty() && is_digit(rest[0])) rest.remove_prefix(1);
  if (!skip(rest, "]:")) return line;
  skip(rest, " ");
  return rest;
}

std::optional<channel::Exception> printed_exception(std::string_view output) {
  const size_t header = output.rfind(kTracebackHeader);
  if (header == kNowhere) return std::nullopt;
  const auto before = last_lines(output.substr(0, output.rfind('\n', header) + 1), 1);
  if (!before.empty() && before[0].contains("Exception ignored")) {
    return printed_exception(output.substr(0, before[0].data() - output.data()));
  }
  const size_t start = start_of_chain(output, header);
  const std::vector<std::string_view> lines = lines_of(output.substr(start));
  const auto in_last = [&](std::string_view line) { return line.data() > output.data() + header; };
  const auto message = std::ranges::find_if(lines, [&](std::string_view line) {
    return in_last(line) && names_exception(without_rank_prefix(line));
  });
  if (message == lines.end()) return std::nullopt;
  const auto speaks = [](std::string_view line) { return !line.contains("frame #") && !trim(line).empty(); };
  if (std::cmp_greater(std::count_if(message + 1, lines.end(), speaks), kLinesAfterLastWords)) {
    return std::nullopt;
  }
  channel::Exception exception{.message = std::string(without_rank_prefix(*message))};
  for (auto line = lines.begin(); line <= message; ++line) {
    exception.traceback.append(without_rank_prefix(*line)).push_back('\n');
  }
  return exception;
}

std::string without_probe(std::string_view stack) {
  std::string kept;
  while (!stack.empty()) {
    const size_t gap = stack.find("\n\n");
    const std::string_view thread = stack.substr(0, gap == kNowhere ? kNowhere : gap + 2);
    if (!thread.contains("_dtrain_probe/") || !thread.contains(" in _serve")) kept += thread;
    stack.remove_prefix(thread.size());
  }
  return kept;
}

std::string chain_messages(std::string_view traceback) {
  std::string messages;
  for (const std::string_view line : lines_of(traceback)) {
    if (!indented(line)) messages.append(line).push_back('\n');
  }
  return messages;
}

std::vector<std::string> relevant_frames(std::string_view stack, size_t count) {
  std::vector<Frame> frames = python_frames(stack);
  std::vector<std::string> shown;
  if (frames.empty()) {
    for (const std::string_view line : lines_of(stack)) {
      if (trim(line).empty() || line.starts_with("Fatal ") || line.ends_with("):") ||
          line.starts_with("Extension modules") || line.contains("<no Python frame>")) {
        continue;
      }
      if (shown.size() < count) shown.emplace_back(trim(line));
    }
    return shown;
  }
  if (!std::ranges::all_of(frames, &Frame::library)) {
    std::erase_if(frames, [](const Frame& frame) { return frame.library; });
  }
  for (size_t index = frames.size() - std::min(count, frames.size()); index < frames.size(); ++index) {
    shown.push_back(std::move(frames[index].text));
  }
  return shown;
}

}  // namespace dtrain::report
