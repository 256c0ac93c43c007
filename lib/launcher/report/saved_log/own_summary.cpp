#include "own_summary.hpp"

#include "dtrain/launcher/report/diagnosis/strings.hpp"
#include "dtrain/launcher/report/diagnosis/wording.hpp"

namespace dtrain::report {
namespace {

constexpr int kMostLines = 60;

std::vector<int> ranks_named(std::string_view text) {
  return skip(text, "rank ") || skip(text, "ranks ") ? listed_numbers(text) : std::vector<int>();
}

/// Takes a row's label off the line, if it has one.
std::string_view take_label(std::string_view& line) {
  for (const std::string_view label : {"Reason ", "Root cause ", "Also ", "Then ", "Hint ", "Earlier ",
                                       "Waiting ", "Where ", "Note ", "Run ", "More "}) {
    if (!skip(line, label)) continue;
    line = trim(line);
    return trim(label);
  }
  return "";
}

/// As "train.py:88 in main", or "#3 in …" of a native stack.
bool is_shown_frame(std::string_view text) {
  const std::string_view place = text.substr(0, text.find(" in "));
  return text.starts_with('#') || (!place.contains(' ') && place.contains(':') && is_digit(place.back()));
}

}  // namespace

Cause cause_in_headline(std::string_view headline) {
  Cause cause{.ranks = ranks_named(headline), .message = std::string(headline)};
  const std::string_view opening = headline.substr(0, headline.find(": "));
  for (const auto& [kind, verb] : kHeadlineVerbs) {
    if (!opening.contains(verb)) continue;
    cause.kind = kind;
    cause.message = after(headline, verb);
    return cause;
  }
  cause.kind = opening.contains(" exited with code 0") ? Kind::kEarlyExit : kind_in_title(opening);
  if (opening.size() < headline.size()) cause.message = after(headline, ": ");
  return cause;
}

void replace_cause(std::optional<Cause>& cause, Cause stated) {
  if (cause && cause->kind == stated.kind && !cause->traceback.empty() &&
      cause->message.starts_with(stated.message.substr(0, 80))) {
    stated.message = cause->message;
    stated.traceback = cause->traceback;
  }
  cause = std::move(stated);
}

bool OwnSummary::read(std::string_view line) {
  if (++lines_ > kMostLines) return false;
  if (trim(line).empty()) return true;
  std::string_view text = trim(line);
  if (const std::string_view label = take_label(text); !label.empty()) {
    label_ = label;
    read_row(text);
  } else if (label_.empty() || label_ == "More" || label_ == "Run") {
    return false;
  } else if (label_ == "Root cause") {
    continue_cause(text);
  }
  return true;
}

void OwnSummary::read_row(std::string_view text) {
  if (label_ == "Reason") reason_ = text;
  if (label_ == "Root cause") {
    diagnosis_.root_cause = Cause{.kind = kind_in_title(text), .ranks = ranks_named(text)};
  }
  if (label_ == "Hint" && diagnosis_.root_cause) diagnosis_.root_cause->hint = text;
  if (label_ == "Also" && !ranks_named(text).empty()) {
    diagnosis_.other_causes.push_back(cause_in_headline(text));
  }
  if (label_ == "Then") {
    diagnosis_.victims = ranks_named(text);
    diagnosis_.stopped = ranks_named(after(text, "dtrain stopped "));
  }
}

void OwnSummary::continue_cause(std::string_view text) {
  Cause& cause = *diagnosis_.root_cause;
  if (is_shown_frame(text)) {
    cause.traceback.append(text).push_back('\n');
  } else if (cause.message.empty()) {
    cause.message = text;
  } else {
    cause.evidence.emplace_back(text);
  }
}

void OwnSummary::apply_to(Diagnosis& diagnosis) const {
  std::optional<Cause> cause = diagnosis.root_cause;
  diagnosis = diagnosis_;
  if (!diagnosis_.root_cause) return;
  replace_cause(cause, *diagnosis_.root_cause);
  diagnosis.root_cause = std::move(cause);
}

}  // namespace dtrain::report
