#include "metrics.hpp"

#include <functional>
#include <map>
#include <ranges>

#include <fmt/format.h>

namespace dtrain::agent {
namespace {

std::string header(std::string_view name, std::string_view type, std::string_view help) {
  return fmt::format("# HELP dtrain_{0} {2}\n# TYPE dtrain_{0} {1}\n", name, type, help);
}

template <typename Value>
std::string metric(std::string_view name, std::string_view type, std::string_view help, Value value) {
  return fmt::format("{}dtrain_{} {}\n", header(name, type, help), name, value);
}

}  // namespace

std::string metrics_text(const report::Report& report) {
  report::DroppedAttempts ended = report.dropped;
  for (size_t next = 1; next < report.attempts.size(); ++next) ended.add(report.attempts[next - 1]);
  const report::Attempt* last = report.attempts.empty() ? nullptr : &report.attempts.back();
  std::string text =
      metric("attempts_total", "counter", "Attempts started.", last != nullptr ? last->attempt + 1 : 0);
  text += header("restarts_total", "counter", "Attempts that followed another, by what ended that one.");
  for (const auto& [cause, count] : ended.endings) {
    text += fmt::format("dtrain_restarts_total{{cause=\"{}\"}} {}\n", cause, count);
  }
  text += metric("lost_seconds_total", "counter",
                 "Time from each failure to the next attempt's first step, or else its start.",
                 ended.lost_seconds);
  text += metric("world_size", "gauge", "Workers in the running attempt.",
                 last != nullptr && !last->end_seconds ? last->world_size : 0);
  return text;
}

std::string metrics_text(const std::vector<report::NodeEvidence>& nodes, const ProgressTracker& tracker) {
  using Figures = report::RankFigures;
  std::string text;
  if (nodes.empty()) return text;
  const std::vector<report::RankEvidence>& ranks = nodes.front().ranks;
  const int64_t step = std::ranges::max(ranks | std::views::transform(&report::RankEvidence::step));
  const auto add = [&](std::string_view name, std::string_view help, const auto& value) {
    if (value) text += metric(name, "gauge", help, *value);
  };
  const report::JobFigures job = report::figures_of(nodes);
  add("step", "The last finished step.", step > 0 || tracker.progress() ? std::optional(step) : std::nullopt);
  add("loss", "Its loss.", tracker.progress().and_then(&channel::Progress::loss));
  add("steps_per_second", "Over the last few seconds.", job.steps_per_second);
  add("seconds_since_progress", "Since a worker's last step.", job.seconds_since_step);

  const auto add_for_ranks = [&](std::string_view name, std::string_view help, auto figure) {
    text += header(name, "gauge", help);
    for (const report::RankEvidence& rank : ranks) {
      if (const auto& value = rank.figures.*figure) {
        text += fmt::format("dtrain_{}{{rank=\"{}\"}} {}\n", name, rank.rank, *value);
      }
    }
  };
  add_for_ranks("worker_wait_share", "Of its time, spent on waiting for other ranks.", &Figures::wait_share);
  add_for_ranks("worker_cpu", "In cores.", &Figures::cpu);
  add_for_ranks("worker_memory_bytes", "Resident.", &Figures::memory_bytes);
  text +=
      header("straggler_slowdown", "gauge", "A step's time, over what it would be without this rank's lag.");
  for (const report::Straggler& straggler : tracker.stragglers()) {
    text += fmt::format("dtrain_straggler_slowdown{{rank=\"{}\"}} {}\n", straggler.rank, straggler.slowdown);
  }
  return text;
}

std::string metrics_text(const std::vector<report::GpuFigures>& gpus) {
  using Gpu = report::GpuFigures;
  std::string text;
  const auto add = [&](std::string_view name, std::string_view help, auto figure) {
    text += header(name, "gauge", help);
    for (const Gpu& gpu : gpus) {
      if (const std::optional<uint64_t> value = std::invoke(figure, gpu)) {
        text += fmt::format("dtrain_{}{{gpu=\"{}\"}} {}\n", name, gpu.index, *value);
      }
    }
  };
  add("gpu_use_percent", "The share of time in which a kernel ran.", &Gpu::use_percent);
  add("gpu_memory_used_bytes", "By all processes.", &Gpu::memory_used_bytes);
  add("gpu_memory_bytes", "All that the GPU has.", &Gpu::memory_bytes);
  add("gpu_temperature_celsius", "Of its core.", &Gpu::celsius);
  add("gpu_throttled", "1 if heat or its power supply slows it.",
      [](const Gpu& gpu) { return !gpu.throttled_by.empty(); });
  return text;
}

}  // namespace dtrain::agent
