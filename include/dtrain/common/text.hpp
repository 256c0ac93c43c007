#pragma once

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace dtrain {

inline constexpr std::string_view kBlanks = " \t\r\n";

inline constexpr size_t kNowhere = std::string_view::npos;

inline constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

/// Moves past `prefix` if the text starts with it.
inline bool skip(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

inline std::string_view trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

inline std::string to_lower(std::string_view text) {
  std::string result(text);
  for (char& letter : result) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return result;
}

/// One word for a POSIX shell.
inline std::string shell_quoted(std::string_view text) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("_-+=.,/:@").contains(static_cast<char>(letter));
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return std::string(text);
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return quoted + "'";
}

/// The text on either side of the first separator, or nothing if there is none.
inline std::optional<std::pair<std::string_view, std::string_view>> split_once(std::string_view text,
                                                                               char separator) {
  const size_t at = text.find(separator);
  if (at == std::string_view::npos) return std::nullopt;
  return std::pair(text.substr(0, at), text.substr(at + 1));
}

/// Every piece, empty ones included. An empty text has none.
inline std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> pieces;
  if (text.empty()) return pieces;
  while (const auto parts = split_once(text, separator)) {
    pieces.push_back(parts->first);
    text = parts->second;
  }
  pieces.push_back(text);
  return pieces;
}

/// The pieces between runs of blanks.
inline std::vector<std::string_view> words(std::string_view text) {
  std::vector<std::string_view> pieces;
  while (!(text = trim(text)).empty()) {
    pieces.push_back(text.substr(0, text.find_first_of(kBlanks)));
    text.remove_prefix(pieces.back().size());
  }
  return pieces;
}

/// Nothing unless the whole text, blanks aside, is one number that fits.
template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  text = trim(text);
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

}  // namespace dtrain
