#include "dtrain/launcher/report/rendering/html.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include <fmt/format.h>

#include "charts.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/report/diagnosis/strings.hpp"
#include "dtrain/launcher/report/rendering/text.hpp"
#include "parts.hpp"

namespace dtrain::report {
namespace {

constexpr size_t kTimelineRows = 32;

constexpr std::string_view kStyle = R"(
:root { color-scheme: light dark; --text: #1c2127; --faint: #636c76; --page: #fff; --panel: #f5f6f8; --line: #d6dae0;
  --cause: #cf222e; --victim: #d98a00; --stopped: #8c959f; --fine: #2e8b57; --curve: #2563c9 }
@media (prefers-color-scheme: dark) { :root { --text: #e3e7ec; --faint: #98a1ac; --page: #14171c; --panel: #1e232a;
  --line: #39414b; --cause: #ff6b66; --curve: #6ea8ff } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--text); background: var(--page); max-width: 62rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.6rem; margin: 0 } h1::first-letter, h2::first-letter { text-transform: uppercase }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem } h3 { font-size: 1rem; margin: 0 0 .4rem }
p { margin: .4rem 0 } .faint, dt { color: var(--faint) }
pre { font: 13px/1.45 ui-monospace, monospace; background: var(--panel); padding: .7rem; margin: .4rem 0;
  border-radius: 4px; white-space: pre-wrap; max-height: 32rem; overflow: auto }
.finding { border-left: 4px solid var(--cause); padding-left: 1rem; margin: 1rem 0 }
.message { color: var(--cause); font-weight: 600 }
summary { cursor: pointer; padding: .15rem 0 } details pre, details p { margin-left: 1.1rem }
.row { display: grid; grid-template-columns: 11rem 1fr; gap: .6rem; align-items: center; font-size: 13px }
.row > :first-child { text-align: right; color: var(--faint); white-space: nowrap; overflow: hidden }
.track { background: var(--panel); height: 14px; margin: 2px 0 } .bar { height: 100%; min-width: 4px; border-radius: 2px }
.key { display: inline-block; width: .8em; height: .8em; border-radius: 2px; margin: 0 .35em 0 0 }
.legend span + span { margin-left: 1.2em }
.cause { background: var(--cause) } .victim { background: var(--victim) }
.stopped { background: var(--stopped) } .fine { background: var(--fine) }
.mark { color: var(--page); font: 700 11px/14px system-ui, sans-serif; padding-right: .4em; text-align: right;
  white-space: nowrap; overflow: hidden }
.attempt { margin: 1.2rem 0 } svg { width: 100%; height: auto } svg text { fill: var(--faint); font-size: 12px }
svg line { stroke: var(--line) } polyline { fill: none; stroke: var(--curve); stroke-width: 2;
  stroke-linecap: round; stroke-linejoin: round }
polyline.first { stroke: var(--fine); stroke-width: 4 } polyline.faint { stroke: var(--stopped); stroke-width: 1.2 }
polyline.dot { stroke-width: 6 } polyline[class]:hover { stroke: var(--cause) }
rect.cause { fill: var(--cause) } rect.victim { fill: var(--victim) } rect.fine { fill: var(--fine) }
rect.shade { opacity: .16 } svg { display: block; margin-bottom: .6rem } p + h3 { margin-top: 1.2rem }
)";

/// Nothing for an empty text.
std::string element(std::string_view tag, std::string_view text, std::string_view css_class = "") {
  if (trim(text).empty()) return "";
  std::string drawn;
  for (const std::string_view line : lines_of(text)) drawn.append(drawn.empty() ? "" : "\n").append(line);
  return fmt::format("<{0}{1}>{2}</{0}>\n", tag,
                     css_class.empty() ? "" : fmt::format(" class=\"{}\"", css_class), escaped(drawn));
}

std::string cause_html(const Cause& cause, const Attempt& attempt) {
  std::string evidence;
  for (const std::string& line : cause.evidence) evidence += line + '\n';
  return fmt::format("<div class=\"finding\">{}{}{}{}{}</div>\n",
                     element("h3", title_of(cause, attempt.nodes)), element("pre", cause.message, "message"),
                     element("pre", cause.traceback), element("pre", evidence),
                     element("p", cause.hint.empty() ? "" : "Hint: " + cause.hint));
}

std::string verdict_html(const Report& report, const Attempt& failure) {
  const bool last = &failure == &report.attempts.back();
  std::string html =
      element("h2", last ? "Root cause" : fmt::format("Latest failure, in attempt {}", failure.attempt + 1));
  html += cause_html(*failure.diagnosis.root_cause, failure);
  for (const Cause& cause : failure.diagnosis.other_causes) html += cause_html(cause, failure);
  const std::string then = effects_text(report, failure.diagnosis);
  return html + element("p", then.empty() ? "" : fmt::format("Then {}.", then));
}

std::string_view role_text(const Diagnosis& diagnosis, int rank) {
  const auto among = [rank](const std::vector<int>& ranks) {
    return std::ranges::binary_search(ranks, rank);
  };
  if (diagnosis.root_cause && among(diagnosis.root_cause->ranks)) return "cause";
  if (std::ranges::any_of(diagnosis.other_causes, among, &Cause::ranks)) return "cause";
  if (among(diagnosis.victims)) return "victim";
  return among(diagnosis.stopped) ? "stopped" : "fine";
}

struct Bar {
  std::vector<int> ranks;
  std::string_view part;
  double seconds = 0;
};

/// One for each rank, or in a large job one for each part played.
std::vector<Bar> bars_of(const Attempt& attempt, double seconds) {
  std::map<int, double> ends;
  for (const NodeEvidence& node : attempt.nodes) {
    for (const RankEvidence& rank : node.ranks) {
      if (rank.exit) ends[rank.rank] = rank.exit->time;
      if (rank.exception && !rank.stop_time) ends[rank.rank] = rank.exception_time;
    }
  }
  std::vector<Bar> bars;
  const bool grouped = std::cmp_greater(attempt.world_size, kTimelineRows);
  for (int rank = 0; rank < std::min(attempt.world_size, 1 << 20); ++rank) {
    const std::string_view part = role_text(attempt.diagnosis, rank);
    if (grouped && attempt.abridged && part == "fine") continue;  // Its lists are cut short.
    auto bar = grouped ? std::ranges::find(bars, part, &Bar::part) : bars.end();
    if (bar == bars.end()) {
      bar = bars.insert(bar, {.part = part, .seconds = ends.contains(rank) ? ends[rank] : seconds});
    }
    bar->ranks.push_back(rank);
  }
  return bars;
}

std::string attempt_html(const Report& report, const Repeat& repeat) {
  const Attempt& attempt = repeat.attempts.back();
  const double seconds = attempt.end_seconds.value_or(report.seconds) - attempt.start_seconds;
  std::string html = element("h3", fmt::format("{}: {}", repeat.label, repeat.ending));
  if (!report.from_log) {
    html += element("p",
                    fmt::format("{} {} into the job and ran for {}",
                                repeat.attempts.size() > 1 ? "The last of them began" : "Began",
                                duration_text(attempt.start_seconds), duration_text(seconds)),
                    "faint");
  }
  for (const Bar& bar : bars_of(attempt, seconds)) {
    const double share = report.from_log || seconds <= 0 ? 1 : std::clamp(bar.seconds / seconds, 0.0, 1.0);
    html += fmt::format(
        R"(<div class="row"><div title="{0}">{0}</div><div class="track"><div class="bar mark {1}" style="width:{2:.1f}%">{3}</div></div></div>)",
        name_ranks(bar.ranks), bar.part, 100 * share, bar.part == "cause" ? "cause" : "");
  }
  return fmt::format("<div class=\"attempt\">{}</div>\n", html);
}

std::string timeline_html(const Report& report) {
  std::string html =
      R"(<h2>Attempts</h2><p class="legend faint"><span><i class="key cause"></i>cause</span>)"
      R"(<span><i class="key victim"></i>victim</span><span><i class="key stopped"></i>stopped by the launcher</span>)"
      R"(<span><i class="key fine"></i>no fault</span></p>)";
  for (const Repeat& repeat : fold_attempts(report)) html += attempt_html(report, repeat);
  return html;
}

std::string ranks_html(const Attempt& attempt) {
  std::string html;
  for (const NodeEvidence& node : attempt.nodes) {
    for (const RankEvidence& rank : node.ranks) {
      const std::string output = element("pre", rank.stderr_tail);
      const std::string body =
          element("pre", stack_of(rank)) +
          (output.empty() ? "" : element("p", "Last output on stderr", "faint") + output);
      if (body.empty()) continue;
      html += fmt::format("<details><summary><i class=\"key {}\"></i>{}</summary>{}</details>\n",
                          role_text(attempt.diagnosis, rank.rank),
                          escaped(fmt::format("{}{}{}: {}", name_ranks({rank.rank}),
                                              node.host.empty() ? "" : " on ", node.host, state_text(rank))),
                          body);
    }
  }
  return html.empty() ? "" : element("h2", fmt::format("Ranks of attempt {}", attempt.attempt + 1)) + html;
}

std::string page_of(std::string_view title, std::string_view body) {
  return fmt::format(R"(<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>dtrain: {}</title><style>{}</style></head>
<body>
{}</body></html>
)",
                     escaped(title), kStyle, body);
}

}  // namespace

std::string html_page(const Report& report) {
  const Attempt* failure = last_failure(report);
  std::string body = element("h1", outcome_text(report));
  if (!report.from_log) {
    body += element("p",
                    fmt::format("{} · run {}{}", report.command, report.run,
                                report.exit_code ? fmt::format(" · exit code {}", *report.exit_code) : ""),
                    "faint");
  }
  body += element("p", report.reason);
  if (failure) body += verdict_html(report, *failure);
  if (!report.attempts.empty() && !report.from_log) body += time_charts(report);
  body += loss_chart(report.losses);
  if (!report.attempts.empty()) body += timeline_html(report) + element("p", dropped_text(report), "faint");
  if (failure) body += ranks_html(*failure);
  return page_of(report.run, body);
}

std::string comparison_page(const std::string& title, const std::string& chart_title,
                            const std::vector<NamedCurve>& curves, const std::vector<std::string>& texts) {
  std::string body = element("h1", title) + comparison_chart(chart_title, curves);
  for (const std::string& text : texts) body += element("pre", text);
  return page_of(title, body);
}

}  // namespace dtrain::report
