#pragma once

#include <string>

#include "dtrain/launcher/report/diagnosis/report.hpp"

namespace dtrain::report {

/// One page that needs no other file and runs no script.
std::string html_page(const Report& report);

struct NamedCurve {
  std::string name;
  std::vector<std::pair<int64_t, double>> points;  ///< Steps and values.
  bool is_faint = false;
};

/// The same kind of page for several runs: one chart, in which the first curve stands out, and then texts.
std::string comparison_page(const std::string& title, const std::string& chart_title,
                            const std::vector<NamedCurve>& curves, const std::vector<std::string>& texts);

}  // namespace dtrain::report
