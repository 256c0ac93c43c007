#include "dtrain/launcher/rendezvous/command_digest.hpp"

#include <algorithm>
#include <cctype>

#include <boost/hash2/sha2.hpp>
#include <fmt/format.h>
#include <fmt/ranges.h>

namespace dtrain::rendezvous {
namespace {

/// Those that follow count as one, so that a shell's glob does not swell every message.
constexpr size_t kMostWords = 256;
constexpr size_t kLongestLabel = 60;

std::string digest_of(std::string_view text) {
  boost::hash2::sha2_256 hash;
  hash.update(text.data(), text.size());
  return to_string(hash.result()).substr(0, 8);
}

/// "--lr" of "--lr" or "--lr=0.1", and "seed" of "seed=1". Empty for what may be a value.
std::string_view name_in(std::string_view word) {
  const std::string_view name = word.substr(0, word.find('='));
  const bool has_value = word.find_first_not_of('=', name.size()) != std::string_view::npos;
  const size_t start = name.find_first_not_of('-');
  const auto plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '-' || letter == '.';
  };
  const bool is_name = start != std::string_view::npos && (start > 0 || has_value) &&
                       std::isalpha(static_cast<unsigned char>(name[start])) != 0 &&
                       name.size() <= kLongestLabel && std::ranges::all_of(name, plain);
  return is_name ? name : "";
}

std::string label_of(std::span<const std::string> words, size_t index) {
  if (index == 0) return "the program";
  if (const std::string_view own = name_in(words[index]); !own.empty()) return std::string(own);
  const std::string& before = words[index - 1];
  return index > 1 && !before.empty() && name_in(before) == before ? before
                                                                   : fmt::format("argument {}", index);
}

const CommandDigest::Word& word_at(const CommandDigest& command, size_t index) {
  static const CommandDigest::Word kAbsent{.digest = "absent"};
  return index < command.words.size() ? command.words[index] : kAbsent;
}

}  // namespace

CommandDigest CommandDigest::of(std::span<const std::string> words) {
  CommandDigest command;
  for (size_t index = 0; index < std::min(words.size(), kMostWords); ++index) {
    command.words.push_back({label_of(words, index), digest_of(words[index])});
  }
  if (words.size() > kMostWords) {
    command.words.push_back({fmt::format("the arguments from number {} on", kMostWords),
                             digest_of(fmt::format("{}", words.subspan(kMostWords)))});
  }
  return command;
}

std::string CommandDigest::mismatch(const CommandDigest& other) const {
  for (size_t index = 0; index < std::max(words.size(), other.words.size()); ++index) {
    const Word& ours = word_at(*this, index);
    const Word& theirs = word_at(other, index);
    if (ours.digest.empty() || ours.digest == theirs.digest) continue;
    return theirs.label.empty() ? ours.label : theirs.label;
  }
  return {};
}

void CommandDigest::widen(const CommandDigest& other) {
  words.resize(std::max(words.size(), other.words.size()));
  for (size_t index = 0; index < words.size(); ++index) {
    if (words[index].digest != word_at(other, index).digest) words[index].digest.clear();
  }
}

}  // namespace dtrain::rendezvous
