#include "dtrain/common/error.hpp"
#include "dtrain/common/json.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/report/rendering/text.hpp"
#include "dtrain/launcher/runs/table.hpp"
#include "dtrain/launcher/runs/views.hpp"

namespace dtrain::runs {
namespace {

constexpr size_t kWidestCell = 70;

std::string cause_of(const report::Report& report) {
  if (report.outcome == report::Outcome::kSucceeded || report.attempts.empty()) return report.reason;
  const report::Attempt& last = report.attempts.back();
  return last.diagnosis.root_cause ? report::headline(*last.diagnosis.root_cause, last.nodes) : report.reason;
}

std::string command_text(const report::Report& report, const Origin& origin) {
  std::string text = report.command;
  for (const std::string& argument : origin.arguments) {
    text += argument.empty() || argument.contains(' ') ? fmt::format(" '{}'", argument) : ' ' + argument;
  }
  return text;
}

}  // namespace

std::string show_runs(const std::vector<Run>& runs, Format format) {
  auto list = nlohmann::ordered_json::array();
  std::vector<Row> rows{
      {"RUN", "NAME", "OUTCOME", "TIME", "ATTEMPTS", "HOST", "COMMAND", "NUMBERS", "CAUSE"}};
  for (const Run& run : runs) {
    report::Report report;
    try {
      report = run.read_report();
    } catch (const Error&) {
      continue;  // It is just being made or pruned.
    }
    const Origin& origin = run.launcher.origin;
    const std::string cause = cause_of(report);
    const std::string outcome(name_of(report.outcome));
    const size_t attempts = report.attempts.size() + report.dropped.count();
    const auto cell = [](std::string_view text) { return cut_to(report::printable(text), kWidestCell); };
    rows.push_back({run.id(), cell(origin.name), outcome, duration_text(report.seconds),
                    std::to_string(attempts), run.launcher.host, cell(command_text(report, origin)),
                    cell(numbers_text(report.numbers)), cell(cause)});
    list.push_back({{"run", run.id()},
                    {"name", origin.name},
                    {"outcome", outcome},
                    {"exit_code", report.exit_code},
                    {"started", report.started},
                    {"seconds", report.seconds},
                    {"attempts", attempts},
                    {"host", run.launcher.host},
                    {"command", report.command},
                    {"arguments", origin.arguments},
                    {"working_folder", origin.working_folder},
                    {"git_commit", origin.git_commit},
                    {"numbers", report.numbers},
                    {"cause", cause},
                    {"folder", weakly_canonical(run.folder).native()}});
  }
  return format == Format::kJson ? dump_json(list, 2) + '\n' : table(std::move(rows));
}

}  // namespace dtrain::runs
