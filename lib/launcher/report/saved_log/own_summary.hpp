#pragma once

#include <string>
#include <string_view>

#include "dtrain/launcher/report/diagnosis/diagnosis.hpp"

namespace dtrain::report {

/// The reverse of headline(), as far as the words allow.
Cause cause_in_headline(std::string_view headline);

/// Replaces a cause by the one that dtrain stated, but keeps its full traceback if the two agree.
void replace_cause(std::optional<Cause>& cause, Cause stated);

/// Reads back the rows of the summary that dtrain prints last. It rests on evidence that no log holds.
class OwnSummary {
 public:
  /// False for a line that is no part of the summary, which has then ended.
  bool read(std::string_view line);

  /// Puts the summary's verdict in place of one from the log alone.
  void apply_to(Diagnosis& diagnosis) const;

  const std::string& reason() const { return reason_; }

 private:
  void read_row(std::string_view text);
  void continue_cause(std::string_view text);

  Diagnosis diagnosis_;
  std::string reason_;
  std::string label_;
  int lines_ = 0;
};

}  // namespace dtrain::report
