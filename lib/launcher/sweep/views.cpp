#include "views.hpp"

#include <ranges>

#include <fmt/ranges.h>

#include "dtrain/common/json.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/report/diagnosis/wording.hpp"
#include "dtrain/launcher/report/rendering/html.hpp"
#include "dtrain/launcher/runs/table.hpp"

namespace dtrain::sweep {
namespace {

using State = Trial::State;

constexpr std::array kStateNames{"finished", "stopped", "running", "waiting", "failed"};
constexpr size_t kMostRankedLines = 40;
constexpr size_t kMostCurves = 200;

const char* name_of(State state) { return kStateNames.at(std::to_underlying(state)); }

std::string value_text(const TrialScheduler& scheduler, const Trial& trial) {
  if (const Value value = scheduler.value_of(trial)) return fmt::format("{:.5g}", *value);
  return trial.curves.contains(scheduler.metric()) ? "not finite" : "-";
}

std::string settings_text(const Plan& plan, const Trial& trial) {
  std::vector<std::string> parts;
  for (const auto& [name, value] : std::views::zip(plan.space().names(), trial.point)) {
    parts.push_back(fmt::format("{}={}", name, value));
  }
  return fmt::to_string(fmt::join(parts, " "));
}

std::string table_of(const Plan& plan, const TrialScheduler& scheduler, std::span<const size_t> indices) {
  std::vector<runs::Row> rows{{"TRIAL", "STATE", scheduler.metric(), "STEPS", "TIME"}};
  rows.front().append_range(plan.space().names());
  for (const size_t index : indices) {
    const Trial& trial = scheduler.trials()[index];
    rows.push_back({std::to_string(index + 1), name_of(trial.state), value_text(scheduler, trial),
                    std::to_string(trial.steps), trial.seconds > 0 ? duration_text(trial.seconds) : ""});
    rows.back().append_range(trial.point);
  }
  return runs::table(std::move(rows));
}

/// Each cause once, with the first trial that it ended.
std::string failures_text(const Plan& plan, const TrialScheduler& scheduler) {
  std::map<std::string, std::vector<size_t>> by_cause;
  for (const auto& [index, trial] : std::views::enumerate(scheduler.trials())) {
    if (trial.state == State::kFailed) by_cause[trial.cause].push_back(index);
  }
  std::string text;
  for (const auto& [cause, indices] : by_cause | std::views::take(kMostRankedLines)) {
    text += fmt::format("Trial {}{} failed: {}\n  dtrain inspect {}\n", indices.front() + 1,
                        indices.size() > 1 ? fmt::format(" and {} more", indices.size() - 1) : "", cause,
                        shell_quoted((plan.folder_of(indices.front()) / "logs").native()));
  }
  return text.empty() ? "" : "\n" + text;
}

std::string best_text(const Plan& plan, const TrialScheduler& scheduler) {
  const auto best = scheduler.best();
  if (!best) return fmt::format("No trial has ended with a finite {}.\n", scheduler.metric());
  return fmt::format("Best    trial {}, with the {} {}: {}\nRepeat  {}\nOutput  {}\n", *best + 1,
                     scheduler.goal().maximise ? "highest" : "lowest", scheduler.metric(),
                     value_text(scheduler, scheduler.trials()[*best]), plan.command_to_repeat(*best),
                     plan.folder_of(*best).native());
}

std::string ranking_text(const Plan& plan, const TrialScheduler& scheduler, size_t most) {
  std::vector<size_t> order = scheduler.ranking();
  std::erase_if(order, [&](size_t index) { return scheduler.trials()[index].state == State::kWaiting; });
  std::string text = table_of(plan, scheduler, std::span(order).first(std::min(order.size(), most)));
  if (order.size() > most) text += fmt::format("and {} more\n", order.size() - most);
  return text + failures_text(plan, scheduler);
}

nlohmann::ordered_json json_of(const Plan& plan, const TrialScheduler& scheduler, size_t index) {
  const Trial& trial = scheduler.trials()[index];
  nlohmann::ordered_json json{{"trial", index + 1}};
  for (const auto& [name, text] : std::views::zip(plan.space().names(), trial.point)) {
    json["settings"][name] = nlohmann::json::accept(text) ? parse_json<nlohmann::ordered_json>(text)
                                                          : nlohmann::ordered_json(text);
  }
  json["metric"] = scheduler.value_of(trial);
  json["steps"] = trial.steps;
  json["state"] = name_of(trial.state);
  json["output"] = plan.folder_of(index).native();
  json["seconds"] = trial.seconds;
  json["command"] = plan.command_to_repeat(index);
  if (trial.state == State::kFailed) json["cause"] = trial.cause;
  return json;
}

}  // namespace

std::string tally(const TrialScheduler& scheduler) {
  std::vector<std::string> parts;
  for (const auto& [place, name] : std::views::enumerate(kStateNames)) {
    const auto count = std::ranges::count(scheduler.trials(), static_cast<State>(place), &Trial::state);
    if (count > 0) parts.push_back(fmt::format("{} {}", count, name));
  }
  return fmt::to_string(fmt::join(parts, ", "));
}

std::string news_of(const Plan& plan, const TrialScheduler& scheduler, size_t index) {
  const Trial& trial = scheduler.trials()[index];
  const std::string result =
      trial.state == State::kFailed
          ? trial.cause
          : fmt::format("{} {} at step {}", scheduler.metric(), value_text(scheduler, trial), trial.steps);
  return report::printable_line(fmt::format("trial {} ({}) {}: {}", index + 1, settings_text(plan, trial),
                                            name_of(trial.state), result));
}

std::vector<std::string> live_table(const Plan& plan, const TrialScheduler& scheduler, size_t rows,
                                    size_t columns) {
  constexpr size_t kOtherLines = 3;  // The tally, the heading and the cursor's.
  const size_t room = std::max(rows, kOtherLines + 1) - kOtherLines;
  std::vector<size_t> shown;
  std::vector<size_t> running;
  for (const size_t index : scheduler.ranking()) {
    const State state = scheduler.trials()[index].state;
    if (state == State::kRunning && running.size() < room) running.push_back(index);
    if (state <= State::kStopped) shown.push_back(index);
  }
  shown.resize(std::min(shown.size(), room - running.size()));
  shown.append_range(running);
  const std::string text = table_of(plan, scheduler, shown) + tally(scheduler);
  std::vector<std::string> lines;
  for (const std::string_view line : split(text, '\n')) lines.push_back(runs::cut_to(line, columns - 1));
  return lines;
}

std::string result_text(const Plan& plan, const TrialScheduler& scheduler) {
  return report::printable(fmt::format("{}\n{}Curves  {}\n", ranking_text(plan, scheduler, kMostRankedLines),
                                       best_text(plan, scheduler), page_file(plan).native()));
}

std::string result_json(const Plan& plan, const TrialScheduler& scheduler) {
  const auto best = scheduler.best();
  nlohmann::ordered_json json{{"metric", scheduler.metric()},
                              {"mode", scheduler.goal().maximise ? "max" : "min"},
                              {"page", page_file(plan).native()},
                              {"best", best ? json_of(plan, scheduler, *best) : nullptr}};
  for (size_t index = 0; index < scheduler.trials().size(); ++index) {
    json["trials"].push_back(json_of(plan, scheduler, index));
  }
  return dump_json(json, 1) + '\n';
}

std::string result_page(const Plan& plan, const TrialScheduler& scheduler) {
  std::vector<report::NamedCurve> curves;
  for (const size_t index : scheduler.ranking() | std::views::take(kMostCurves)) {
    const Trial& trial = scheduler.trials()[index];
    const auto found = trial.curves.find(scheduler.metric());
    if (found == trial.curves.end()) continue;
    curves.push_back(
        {news_of(plan, scheduler, index), found->second.points, trial.state != State::kFinished});
  }
  return report::comparison_page(plan.folder().filename(), scheduler.metric() + " by step", curves,
                                 {best_text(plan, scheduler), ranking_text(plan, scheduler, kMostTrials)});
}

}  // namespace dtrain::sweep
