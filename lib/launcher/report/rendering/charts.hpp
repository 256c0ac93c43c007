#pragma once

// The page's charts, as inline SVG.

#include <string>
#include <string_view>

#include "dtrain/launcher/report/diagnosis/report.hpp"
#include "dtrain/launcher/report/rendering/html.hpp"

namespace dtrain::report {

/// Every text that workers or users wrote passes through this on its way into the page.
std::string escaped(std::string_view text);

/// The attempts, what each failure cost, the stragglers and the history, all on one axis of time.
std::string time_charts(const Report& report);

/// Nothing for fewer than two points.
std::string loss_chart(const std::vector<LossPoint>& losses);

/// Pointing at a curve shows its name. The axis fits the best half, so that a run which diverges flattens
/// nothing.
std::string comparison_chart(std::string_view title, const std::vector<NamedCurve>& curves);

}  // namespace dtrain::report
