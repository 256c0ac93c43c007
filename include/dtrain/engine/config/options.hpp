#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace dtrain::engine {

class JobFile;
struct Node;

/// The values that a number may take, ends included.
struct Range {
  double low = 0;
  double high = 1e15;
};
inline constexpr Range kAnyNumber{-1e15, 1e15};
inline constexpr Range kPositive{1e-300, 1e15};
inline constexpr Range kFraction{0, 1};
inline constexpr Range kCount{1, 1 << 30};

/// In place of a default: the job must give the value.
inline constexpr std::nullopt_t kRequired = std::nullopt;

/// One map of the job file. Asking for a key is what makes it valid: a key that nobody asks for is refused.
///
/// No reader throws. A bad value is noted and a harmless one returned, so that one pass finds every mistake.
class Options {
 public:
  using Pair = std::array<int64_t, 2>;

  Options(JobFile& file, const Node* node, std::string name, int line);

  /// Whether the key is given, and not as null.
  bool has(const std::string& key) const;
  /// Whether it is given as null, for the few keys where PyTorch's None is not the default.
  bool is_null(const std::string& key) const;
  bool is_list(const std::string& key) const;
  /// The key's value as it is written, unchecked; "" unless that is a plain value.
  std::string peek(const std::string& key) const;

  bool flag(const std::string& key, bool fallback) const;
  int64_t integer(const std::string& key, std::optional<int64_t> fallback, Range range = kCount) const;
  double number(const std::string& key, std::optional<double> fallback, Range range = {}) const;
  std::string text(const std::string& key, const std::optional<std::string>& fallback) const;
  /// One of `choices`, in any letter case. Returns "" for a bad one that has no fallback.
  std::string choice(const std::string& key, const std::optional<std::string>& fallback,
                     const std::vector<std::string>& choices) const;

  /// A required path: from the job file's folder or, on the command line, from the current one.
  /// It is no part of the job's identity, so that files can move; `identify` their contents instead.
  std::filesystem::path path(const std::string& key) const;
  std::vector<std::filesystem::path> paths(const std::string& key) const;
  /// The same section, with the paths that the job file gives in it starting from `folder`.
  Options within(const std::filesystem::path& folder) const;

  /// A single value counts as a list of one, and a missing key as an empty list unless `required`.
  std::vector<int64_t> integers(const std::string& key, Range range = kCount, bool required = false) const;
  std::vector<double> numbers(const std::string& key, Range range = {}, bool required = false) const;
  std::vector<std::string> texts(const std::string& key, bool required = false) const;
  /// A height and a width, or one number for both.
  Pair pair(const std::string& key, std::optional<Pair> fallback, Range range = kCount) const;
  /// The same, where either may be null, which gives 0.
  Pair pair_with_nulls(const std::string& key, Range range) const;

  /// For a Python callable: all keys but the `reserved`, as a JSON object with YAML's types. They are not
  /// added to the job's settings.
  std::string arguments(const std::vector<std::string>& reserved) const;
  /// The same for one key's value.
  std::string argument(const std::string& key) const;
  /// Where its paths start from.
  const std::filesystem::path& folder() const { return folder_; }

  /// A missing section is an empty one.
  Options section(const std::string& key) const;
  std::vector<Options> sections(const std::string& key) const;

  /// Notes a mistake in `key`, or in the section itself if `key` is empty.
  void refuse(const std::string& key, const std::string& reason) const;
  /// Runs `work`. If it throws, that becomes this section's mistake and the result is false. A
  /// PythonError passes through.
  bool attempt(const std::function<void()>& work) const;
  /// Leaves this section's other keys unjudged, when what they mean cannot be known.
  void abandon() const;
  /// How many the whole job has shown so far.
  size_t mistakes() const;
  bool sound() const { return mistakes() == 0; }

  /// Tells the user, in the plan, what becomes of a key that has no effect of its own.
  void note(const std::string& key, const std::string& remark) const;
  /// Adds a fact to the job's settings, as any value that differs from its default is added.
  void identify(const std::string& key, const std::string& value) const;

  /// A key's dotted name, such as "train.epochs".
  std::string name(const std::string& key = "") const;
  /// "job.yaml:12: train.epochs"
  std::string where(const std::string& key = "") const;

 private:
  int line_of(const std::string& key) const;
  const Node* ask(const std::string& key, bool required) const;
  std::vector<const Node*> ask_list(const std::string& key, bool required) const;
  std::optional<std::string> to_text(const std::string& key, const Node& node) const;
  double to_number(const std::string& key, const Node& node, Range range, bool whole) const;
  double read_number(const std::string& key, std::optional<double> fallback, Range range, bool whole) const;
  std::vector<double> read_numbers(const std::string& key, Range range, bool required, bool whole) const;

  JobFile* file_;
  const Node* node_;  ///< Null for a missing section.
  std::string name_;
  int line_;
  std::filesystem::path folder_;
};

}  // namespace dtrain::engine
