#pragma once

#include <span>
#include <string>
#include <vector>

namespace dtrain::rendezvous {

/// A program and its arguments, in a form that nodes can compare without telling each other the values,
/// which may be secrets.
struct CommandDigest {
  struct Word {
    std::string label;   ///< "--lr", "train.epochs", "argument 2".
    std::string digest;  ///< Empty matches any word, or none.
    bool operator==(const Word&) const = default;
  };
  std::vector<Word> words;

  static CommandDigest of(std::span<const std::string> words);

  /// The label of the first word in which `other` does not match; empty if it matches.
  std::string mismatch(const CommandDigest& other) const;
  /// Makes each word in which `other` differs match anything.
  void widen(const CommandDigest& other);

  bool operator==(const CommandDigest&) const = default;
};

}  // namespace dtrain::rendezvous
