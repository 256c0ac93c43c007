#pragma once

// A job file as a plain tree, with its aliases, merge keys and !join tags already resolved.

#include <string>
#include <string_view>
#include <vector>

namespace dtrain::engine {

struct Node {
  enum class Kind { kNull, kScalar, kList, kMap };

  Kind kind = Kind::kNull;
  std::string key;   ///< Its name in the map that holds it, or its index in the list.
  std::string text;  ///< A scalar's value.
  std::vector<Node> children;
  std::string tag;       ///< Only in a foreign document.
  int line = 0;          ///< From 1; 0 for a value from the command line.
  bool quoted = false;   ///< It is text, whatever it looks like.
  bool aliased = false;  ///< It has an anchor that is used elsewhere.

  const Node* find(std::string_view name) const;
  /// Whether a section at any depth of it has a Python type.
  bool uses_python() const;
};

/// Another program's file keeps the tags that cannot be resolved, and as in PyYAML the last of two equal keys
/// counts.
enum class Dialect { kJob, kForeign };

/// Parses YAML or JSON. `source` names it in messages. Throws UsageError.
Node parse_document(std::string_view text, const std::string& source, Dialect dialect = Dialect::kJob);

/// Applies "train.epochs=3". A value in brackets, braces or quotes is read as YAML. Throws UsageError.
void apply_override(Node& root, std::string_view assignment);

}  // namespace dtrain::engine
