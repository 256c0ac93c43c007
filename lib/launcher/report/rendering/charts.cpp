#include "charts.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <ranges>

#include <fmt/format.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/report/rendering/text.hpp"

namespace dtrain::report {
namespace {

constexpr double kLeft = 70;
constexpr double kRight = 960;
constexpr double kPlotTop = 10;
constexpr double kPlotBottom = 110;
constexpr double kBarHeight = 16;
constexpr size_t kMostListedCosts = 20;

using Label = std::function<std::string(double)>;

struct Axis {
  double low = 0;
  double high = 0;
  double tick = 1;
  Label label;
  double bottom = kPlotBottom;

  double share(double value) const {
    return high > low ? std::clamp((value - low) / (high - low), 0.0, 1.0) : 0.5;
  }
  double x(double value) const { return std::lerp(kLeft, kRight, share(value)); }
  double y(double value) const { return std::lerp(bottom, kPlotTop, share(value)); }

  std::vector<double> ticks() const {
    constexpr size_t kMostTicks = 12;
    std::vector<double> found;
    for (size_t count = 0; count < kMostTicks; ++count) {
      const double value = (std::ceil(low / tick) + static_cast<double>(count)) * tick;
      if (value <= high) found.push_back(value);
    }
    return found;
  }
};

/// The least of 1, 2 and 5 times a power of ten that is no less.
double round_step(double least) {
  if (!(least > 0) || !std::isfinite(least)) return 1;
  const double power = std::pow(10, std::floor(std::log10(least)));
  for (const double factor : {1, 2, 5}) {
    if (least <= factor * power) return factor * power;
  }
  return 10 * power;
}

Axis time_axis(double seconds) {
  constexpr auto kTicks =
      std::to_array<double>({10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200});
  constexpr double kDay = 86400;
  const double least = seconds / 8;
  if (least <= 5) return {0, seconds, round_step(least), duration_text};
  const auto* tick = std::ranges::lower_bound(kTicks, least);
  return {0, seconds, tick != kTicks.end() ? *tick : kDay * round_step(least / kDay), duration_text};
}

std::string number_text(double number) { return fmt::format("{:.4g}", number); }

Axis value_axis(const std::vector<double>& values, bool from_zero) {
  auto [low, high] = std::ranges::minmax(values);
  if (from_zero) low = 0;
  const double tick = round_step((high > low ? high - low : std::abs(high)) / 4);
  return {std::floor(low / tick) * tick, std::ceil(high / tick) * tick, tick, number_text};
}

std::string tick_labels(const Axis& axis, double bottom) {
  std::string svg;
  for (const double tick : axis.ticks()) {
    svg += fmt::format(
        R"(<line x1="{0:.1f}" x2="{0:.1f}" y1="{1}" y2="{2}"/><text x="{0:.1f}" y="{3}" text-anchor="middle">{4}</text>)",
        axis.x(tick), bottom, bottom + 4, bottom + 18, axis.label(tick));
  }
  return svg;
}

std::string svg_of(std::string_view label, double bottom, const Axis& across, std::string_view content) {
  return fmt::format(R"(<svg viewBox="0 0 1000 {}" role="img" aria-label="{}">{}{}</svg>)", bottom + 26,
                     escaped(label), content, tick_labels(across, bottom));
}

struct Stretch {
  double from = 0;
  double to = 0;
  std::string text;
};

std::string rectangles(const std::vector<Stretch>& stretches, const Axis& time, std::string_view css_class,
                       double top, double height) {
  std::string svg;
  for (const Stretch& each : stretches) {
    svg += fmt::format(
        R"(<rect class="{}" x="{:.1f}" y="{}" width="{:.1f}" height="{}"><title>{}</title></rect>)",
        css_class, time.x(each.from), top, std::max(time.x(each.to) - time.x(each.from), 1.5), height,
        escaped(each.text));
  }
  return svg;
}

std::string grid_lines(const Axis& up) {
  std::string svg;
  for (const double tick : up.ticks()) {
    svg += fmt::format(
        R"(<line x1="{0}" x2="{1}" y1="{2:.1f}" y2="{2:.1f}"/><text x="{3}" y="{4:.1f}" text-anchor="end">{5}</text>)",
        kLeft, kRight, up.y(tick), kLeft - 8, up.y(tick) + 4, up.label(tick));
  }
  return svg;
}

std::string coordinates(std::ranges::range auto&& points, const Axis& across, const Axis& up) {
  std::string text;
  for (const auto& [at, value] : points) {
    text += fmt::format("{:.1f},{:.1f} ", across.x(static_cast<double>(at)), up.y(value));
  }
  return std::ranges::size(points) == 1 ? text + text
                                        : text;  // A line of no length is drawn as its round end.
}

Axis step_axis(const std::vector<double>& steps) {
  const auto [first, last] = std::ranges::minmax(steps);
  return {first, last, std::max(round_step((last - first) / 8), 1.0),
          [](double step) { return fmt::format("{:.0f}", step); }};
}

/// `background` is drawn behind the curve.
std::string chart(std::string_view title, const Series& series, const Axis& across, bool from_zero,
                  std::string_view background = "") {
  if (series.values.empty() || series.values.size() != series.seconds.size()) return "";
  const Axis up = value_axis(series.values, from_zero);
  const std::string svg =
      fmt::format(R"({}{}<polyline points="{}"/>)", background, grid_lines(up),
                  coordinates(std::views::zip(series.seconds, series.values), across, up));
  return fmt::format("<h3>{}</h3>{}\n", escaped(title), svg_of(title, kPlotBottom, across, svg));
}

/// From each failure until training went on.
std::vector<Stretch> losses_of_time(const Report& report) {
  std::vector<Stretch> stretches;
  for (const Attempt& attempt : report.attempts) {
    if (!attempt.lost_seconds || !attempt.end_seconds) continue;
    const auto& cause = attempt.diagnosis.root_cause;
    const double from = attempt.failed_seconds.value_or(*attempt.end_seconds);
    stretches.push_back(
        {from, from + *attempt.lost_seconds,
         fmt::format("At {}, {} lost: {}", duration_text(from), duration_text(*attempt.lost_seconds),
                     cause ? headline(*cause, attempt.nodes) : attempt.note)});
  }
  return stretches;
}

std::vector<Stretch> slow_stretches(const Report& report) {
  std::vector<Stretch> stretches;
  const auto together = [](const Straggler& one, const Straggler& other) {
    return one.start_seconds == other.start_seconds && one.end_seconds == other.end_seconds;
  };
  for (const auto group : report.stragglers | std::views::chunk_by(together)) {
    const double from = group.front().start_seconds;
    const double to = group.front().end_seconds.value_or(report.seconds);
    for (const std::string& text : describe(std::vector(std::from_range, group))) {
      stretches.push_back(
          {from, to, fmt::format("From {} to {}, {}", duration_text(from), duration_text(to), text)});
    }
  }
  return stretches;
}

std::string listed(const std::vector<Stretch>& stretches, std::string_view css_class) {
  std::string html;
  for (const Stretch& each : stretches | std::views::take(kMostListedCosts)) {
    html += fmt::format("<p><i class=\"key {}\"></i>{}</p>\n", css_class, escaped(each.text));
  }
  if (stretches.size() <= kMostListedCosts) return html;
  return html + fmt::format("<p class=\"faint\">And {} more</p>\n", stretches.size() - kMostListedCosts);
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string result;
  for (const char c : printable(text)) {
    if (std::string_view("<>&\"'").contains({&c, 1})) {
      result += fmt::format("&#{};", static_cast<int>(c));
    } else {
      result += c;
    }
  }
  return result;
}

std::string time_charts(const Report& report) {
  const Axis time = time_axis(report.seconds);
  std::vector<Stretch> attempts;
  attempts.reserve(report.attempts.size());
  for (const Attempt& attempt : report.attempts) {
    attempts.push_back({attempt.start_seconds, attempt.end_seconds.value_or(report.seconds),
                        fmt::format("Attempt {}", attempt.attempt + 1)});
  }
  const std::vector<Stretch> lost = losses_of_time(report);
  const std::vector<Stretch> slow = slow_stretches(report);
  const auto marks = [&](std::string_view shade, double top, double height) {
    return rectangles(slow, time, fmt::format("victim{}", shade), top, height) +
           rectangles(lost, time, fmt::format("cause{}", shade), top, height);
  };
  std::string html = "<h2>Over time</h2>" +
                     svg_of("Attempts", kBarHeight, time,
                            rectangles(attempts, time, "fine", 0, kBarHeight) + marks("", 0, kBarHeight)) +
                     listed(lost, "cause") + listed(slow, "victim");

  const std::string shades = marks(" shade", kPlotTop, kPlotBottom - kPlotTop);
  const History& history = report.history;
  Series mebibytes = history.memory_bytes;
  for (double& value : mebibytes.values) value /= 1 << 20;
  html += chart("Steps a second", history.steps_per_second, time, /*from_zero=*/true, shades);
  html += chart("Memory of this node's largest worker, in MiB", mebibytes, time, /*from_zero=*/true, shades);
  for (const auto& [name, series] : history.logged) {
    html += chart(name, series, time, /*from_zero=*/false, shades);
  }
  return html;
}

std::string loss_chart(const std::vector<LossPoint>& losses) {
  Series series;
  for (const LossPoint& point : losses) {
    if (!std::isfinite(point.loss)) continue;
    series.seconds.push_back(static_cast<double>(point.step));
    series.values.push_back(point.loss);
  }
  if (series.values.size() < 2) return "";
  return chart("Loss by step", series, step_axis(series.seconds), /*from_zero=*/false);
}

std::string comparison_chart(std::string_view title, const std::vector<NamedCurve>& curves) {
  constexpr double kTallBottom = 400;
  std::vector<double> steps;
  std::vector<double> values;
  for (const auto& [place, curve] : std::views::enumerate(curves)) {
    for (const auto& [step, value] : curve.points) {
      steps.push_back(static_cast<double>(step));
      if (2 * place <= std::ssize(curves)) values.push_back(value);
    }
  }
  if (values.empty()) return "";
  const Axis across = step_axis(steps);
  Axis up = value_axis(values, /*from_zero=*/false);
  up.bottom = kTallBottom;
  std::string svg = grid_lines(up);
  for (const NamedCurve& curve : curves | std::views::reverse) {
    const char* look = curve.is_faint ? "faint" : "plain";
    svg += fmt::format(R"(<polyline class="{}{}" points="{}"><title>{}</title></polyline>)",
                       &curve == curves.data() ? "first" : look, curve.points.size() == 1 ? " dot" : "",
                       coordinates(curve.points, across, up), escaped(curve.name));
  }
  return fmt::format("<h2>{}</h2>{}\n", escaped(title), svg_of(title, kTallBottom, across, svg));
}

}  // namespace dtrain::report
