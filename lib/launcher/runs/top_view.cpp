#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <ranges>

#include <fmt/format.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/report/diagnosis/wording.hpp"
#include "dtrain/launcher/runs/table.hpp"
#include "dtrain/launcher/runs/views.hpp"

namespace dtrain::runs {
namespace {

struct Shown {
  const report::NodeEvidence* node;
  const report::RankEvidence* rank;
  double outlier_score = 0;
};

using Figure = double (*)(const Shown&);

double step_of(const Shown& each) { return static_cast<double>(each.rank->step()); }
double wait_of(const Shown& each) { return each.rank->figures.wait_share.value_or(0); }
double cpu_of(const Shown& each) { return each.rank->figures.cpu.value_or(0); }
double memory_of(const Shown& each) {
  return static_cast<double>(each.rank->figures.memory_bytes.value_or(0));
}

/// Adds how far each is from the median, in units of how far ranks usually are.
void add_outlier_score(std::vector<Shown>& workers, Figure figure) {
  const auto median_of = [&](auto of) {
    auto values = workers | std::views::transform(of) | std::ranges::to<std::vector>();
    const auto middle = values.begin() + std::ssize(values) / 2;
    std::ranges::nth_element(values, middle);
    return *middle;
  };
  const double median = median_of(figure);
  const auto distance = [&](const Shown& each) { return std::abs(figure(each) - median); };
  const double usual = std::max(median_of(distance), 0.01 * std::max(median, 1.0));
  for (Shown& each : workers) each.outlier_score = std::max(each.outlier_score, distance(each) / usual);
}

/// Moves all but `room` of them into the result: those that are most alike.
std::vector<Shown> fold_usual(std::vector<Shown>& workers, size_t room, const Status& status) {
  for (const Figure figure : {step_of, wait_of, cpu_of, memory_of}) add_outlier_score(workers, figure);
  const auto interest = [&](const Shown& each) {
    const std::string state = state_of(*each.node, *each.rank);
    return std::tuple(state != "running" && state != "succeeded",
                      std::ranges::contains(status.stragglers, each.rank->rank, &report::Straggler::rank),
                      each.outlier_score, -each.rank->rank);
  };
  const auto end = workers.begin() + static_cast<ptrdiff_t>(room);
  std::ranges::partial_sort(workers, end, std::greater(), interest);
  std::vector<Shown> rest(end, workers.end());
  workers.erase(end, workers.end());
  std::ranges::sort(workers, {}, [](const Shown& each) { return each.rank->rank; });
  return rest;
}

std::string others_text(const std::vector<Shown>& others) {
  const auto range = [&](Figure figure, auto text) {
    const auto [low, high] = std::ranges::minmax(others | std::views::transform(figure));
    return text(low) == text(high) ? text(low) : fmt::format("{} to {}", text(low), text(high));
  };
  return fmt::format("{} more: wait {}, CPU {}, {}, step {}", others.size(), range(wait_of, percent_text),
                     range(cpu_of, percent_text),
                     range(memory_of, [](double bytes) { return bytes_text(static_cast<uint64_t>(bytes)); }),
                     range(step_of, [](double step) { return fmt::format("{:.0f}", step); }));
}

/// "97% 20 GiB 61 C". A worker that was given no GPU by number has that of its local rank.
std::string gpu_text(const Shown& worker) {
  const std::vector<report::GpuFigures>& gpus = worker.node->gpus;
  auto gpu =
      std::ranges::find(gpus, parse_number<int>(worker.rank->gpu).value_or(-1), &report::GpuFigures::index);
  if (gpu == gpus.end() && gpus.size() == worker.node->ranks.size()) {
    gpu = gpus.begin() + worker.rank->local_rank;
  }
  if (gpu >= gpus.end()) return "";
  return fmt::format("{}{}{}{}", gpu->use_percent ? fmt::format("{}% ", *gpu->use_percent) : "",
                     bytes_text(gpu->memory_used_bytes),
                     gpu->celsius ? fmt::format(" {} C", *gpu->celsius) : "",
                     gpu->throttled_by.empty() ? "" : " throttled");
}

std::string worker_table(const std::vector<Shown>& workers, size_t columns) {
  constexpr size_t kHost = 1;
  constexpr size_t kPid = 2;
  constexpr size_t kWideEnough = 100;
  std::vector<Row> rows{worker_heading()};
  rows.front().insert(rows.front().end() - 1, "GPU");
  for (const Shown& each : workers) {
    Row& row = rows.emplace_back(worker_row(*each.node, *each.rank));
    row.insert(row.end() - 1, gpu_text(each));
    row[kHost] = cut_to(report::printable(row[kHost]), columns / 5);
    if (columns < kWideEnough) row[kPid].clear();
  }
  return table(std::move(rows));
}

}  // namespace

std::vector<std::string> show_top(const Run& run, const Status& status, size_t rows, size_t columns) {
  std::vector<std::string> lines = status_lines(run, status);
  lines.resize(std::min(lines.size(), std::max<size_t>(rows / 2, 1)));
  std::vector<Shown> workers;
  for (const report::NodeEvidence& node : status.nodes) {
    for (const report::RankEvidence& rank : node.ranks) workers.push_back({&node, &rank});
  }
  if (!workers.empty()) {
    lines.emplace_back();
    const size_t room = std::max(rows, lines.size() + 2) - lines.size() - 1;
    const std::vector<Shown> others =
        workers.size() > room ? fold_usual(workers, room - 1, status) : std::vector<Shown>();
    const std::string text = worker_table(workers, columns);
    for (const std::string_view line : split(trim(text), '\n')) lines.emplace_back(line);
    if (!others.empty()) lines.push_back(others_text(others));
  }
  lines.resize(std::min(lines.size(), rows));
  for (std::string& line : lines) line = cut_to(line, columns);
  return lines;
}

}  // namespace dtrain::runs
