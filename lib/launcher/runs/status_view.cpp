#include "dtrain/common/json.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/launcher/os/signal_names.hpp"
#include "dtrain/launcher/report/rendering/text.hpp"
#include "dtrain/launcher/runs/table.hpp"
#include "dtrain/launcher/runs/views.hpp"

namespace dtrain::runs {
namespace {

using Json = nlohmann::ordered_json;

std::string progress_text(const report::RankEvidence& rank) {
  std::string text = fmt::format("step {}", rank.step());
  if (!rank.progress) return text;
  if (rank.progress->total_steps > 0) text += fmt::format(" of {}", rank.progress->total_steps);
  const std::string numbers = numbers_text(rank.progress->numbers());
  return numbers.empty() ? text : fmt::format("{}, {}", text, numbers);
}

std::string detail_of(const report::RankEvidence& rank) {
  if (rank.exit) {
    return rank.exit->signal != 0 ? os::signal_name(rank.exit->signal)
                                  : fmt::format("exit code {}", rank.exit->code);
  }
  if (rank.progress || rank.figures.steps > 0) return progress_text(rank);
  return rank.sample && rank.sample->waiting ? "waiting for other ranks" : "";
}

Json worker_json(const report::NodeEvidence& node, const report::RankEvidence& rank, bool stacks) {
  Json worker{{"rank", rank.rank},
              {"host", node.host},
              {"pid", rank.pid},
              {"state", state_of(node, rank)},
              {"node_rank", node.node_rank},
              {"local_rank", rank.local_rank},
              {"warm", rank.warm},
              {"step", rank.step()},
              {"wait_share", rank.figures.wait_share},
              {"cpu", rank.figures.cpu},
              {"memory_bytes", rank.figures.memory_bytes}};
  if (rank.progress) worker["values"] = rank.progress->numbers();
  if (stacks) worker["stack"] = rank.sample ? Json(rank.sample->stack) : Json();
  return worker;
}

Json status_json(const Run& run, const Status& status, bool stacks) {
  Json workers = Json::array();
  Json gpus = Json::array();
  for (const report::NodeEvidence& node : status.nodes) {
    for (const report::GpuFigures& gpu : node.gpus) {
      gpus.emplace_back(nlohmann::json(gpu))["host"] = node.host;
    }
    for (const report::RankEvidence& rank : node.ranks) workers.push_back(worker_json(node, rank, stacks));
  }
  Json stragglers = Json::array();
  for (const report::Straggler& each : status.stragglers) {
    stragglers.push_back({{"rank", each.rank},
                          {"host", each.host},
                          {"slowdown", each.slowdown},
                          {"where", each.where},
                          {"throttled_by", each.throttled_by}});
  }
  const report::JobFigures job = report::figures_of(status.nodes);
  return {{"run", run.id()},
          {"name", run.launcher.origin.name},
          {"state", status.state},
          {"attempt", status.attempt},
          {"restarts", status.restarts},
          {"warm", report::started_warm(status.nodes)},
          {"steps_per_second", job.steps_per_second},
          {"seconds_since_progress", job.seconds_since_step},
          {"stragglers", std::move(stragglers)},
          {"workers", std::move(workers)},
          {"gpus", std::move(gpus)}};
}

std::string rate_text(double steps_per_second) {
  if (steps_per_second >= 100) return fmt::format("{:.0f} steps a second", steps_per_second);
  if (steps_per_second >= 0.5) return fmt::format("{:.3g} steps a second", steps_per_second);
  return fmt::format("{} a step", duration_text(1 / std::max(steps_per_second, 1e-9)));
}

}  // namespace

std::string state_of(const report::NodeEvidence& node, const report::RankEvidence& rank) {
  if (rank.exit) {
    if (rank.stop_time) return "stopped";
    return rank.exit->clean() ? "succeeded" : "failed";
  }
  if (!node.lost.empty()) return "unreachable";
  if (rank.failed()) return "failed";
  if (rank.stop_time) return "stopping";
  if (rank.process_state == 'T') return "suspended";
  return rank.pid == 0 ? "starting" : "running";
}

Row worker_heading() { return {"RANK", "HOST", "PID", "STATE", "WAIT", "CPU", "MEMORY", ""}; }

Row worker_row(const report::NodeEvidence& node, const report::RankEvidence& rank) {
  const report::RankFigures& figures = rank.figures;
  return {std::to_string(rank.rank),
          node.host,
          std::to_string(rank.pid),
          state_of(node, rank),
          figures.wait_share.transform(percent_text).value_or(""),
          figures.cpu.transform(percent_text).value_or(""),
          figures.memory_bytes.transform(bytes_text).value_or(""),
          detail_of(rank)};
}

std::vector<std::string> status_lines(const Run& run, const Status& status) {
  if (!status.attempt) return {fmt::format("run {} is waiting for an attempt to start", run.title())};
  const char* start = report::started_warm(status.nodes) ? ", started warm" : ", started cold";
  std::vector lines{fmt::format("run {} is {} (attempt {}, {} spent{})", run.title(), status.state,
                                *status.attempt + 1, counted(status.restarts, "restart"),
                                *status.attempt > 0 ? start : "")};
  if (const report::JobFigures job = report::figures_of(status.nodes); job.seconds_since_step) {
    lines.push_back(fmt::format("{}the last step was {} ago",
                                job.steps_per_second ? rate_text(*job.steps_per_second) + "; " : "",
                                duration_text(*job.seconds_since_step)));
  }
  lines.append_range(report::describe(status.stragglers));
  return lines;
}

std::string show_status(const Run& run, const Status& status, bool stacks, Format format) {
  if (format == Format::kJson) return dump_json(status_json(run, status, stacks), 2) + '\n';
  std::string text;
  for (const std::string& line : status_lines(run, status)) text += line + '\n';
  if (!status.attempt) return text;
  std::vector<Row> rows{worker_heading()};
  std::string gpus;
  for (const report::NodeEvidence& node : status.nodes) {
    for (const report::GpuFigures& gpu : node.gpus) gpus += table({{node.host, report::describe(gpu)}});
    for (const report::RankEvidence& rank : node.ranks) rows.push_back(worker_row(node, rank));
  }
  text += '\n' + table(std::move(rows));
  if (!gpus.empty()) text += '\n' + gpus;
  return stacks ? text + '\n' + report::folded_stacks({.nodes = status.nodes}) : text;
}

}  // namespace dtrain::runs
