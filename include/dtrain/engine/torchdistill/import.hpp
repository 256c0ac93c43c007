#pragma once

#include <string>
#include <vector>

namespace dtrain::engine::torchdistill {

struct Imported {
  /// A job file, whose comments say what has no place in it. Paths in it are absolute.
  std::string job;
  /// "file:line: key: reason", for all that the job would compute otherwise than torchdistill. The job lists
  /// these too, under a key that stops it from running until the user has removed that.
  std::vector<std::string> gaps;
};

/// Translates a configuration of either form, and runs none of its code. Its paths start from the current
/// folder. Throws UsageError with all its mistakes.
Imported import_configuration(std::string_view text, const std::string& file);

}  // namespace dtrain::engine::torchdistill
