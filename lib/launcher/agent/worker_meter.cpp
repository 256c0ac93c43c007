#include "worker_meter.hpp"

#include <algorithm>
#include <ranges>
#include <vector>

namespace dtrain::agent {
namespace {

constexpr size_t kEntriesKept = 6;
constexpr size_t kStepsKept = 31;
/// Over the median. A longer step has an evaluation or a checkpoint in it, for which one rank may well be
/// late.
constexpr double kLongestUsualStep = 1.25;
constexpr double kCpuSeconds = 1;
/// Of the time between a worker's messages, after which the next is overdue.
constexpr double kOverdue = 1.5;

double share(double part, double whole) { return whole > 0 ? std::max(part, 0.0) / whole : 0; }

}  // namespace

report::RankTiming WorkerMeter::add(const channel::Figures& figures, const os::Usage& usage, double now) {
  if (!entries_.empty() && figures.steps <= entries_.back().steps) {
    entries_.clear();  // A wrapper's next program.
  }
  Entry entry{.reading = {now, usage},
              .steps = figures.steps,
              .step_time = now - figures.seconds_since_step,
              .spins = figures.spins};
  report::RankTiming timing{.on_gpu = figures.on_gpu};
  for (const channel::SampledStep& step : figures.sampled_steps) {
    if (step_seconds_.size() == kStepsKept) step_seconds_.pop_front();
    step_seconds_.push_back(step.seconds);
  }
  timing.step_seconds = usual_step_seconds();
  for (const channel::SampledStep& step : figures.sampled_steps) {
    entry.in_flight += step.weight * step.in_flight;
    entry.weight += step.weight;
    if (step.seconds > kLongestUsualStep * timing.step_seconds) continue;
    timing.in_flight += step.weight * step.in_flight;
    timing.weight += step.weight;
  }
  timing.in_flight = share(timing.in_flight, timing.weight);
  const Reading& before = entries_.empty() ? newer_ : entries_.back().reading;
  timing.cpu_wait = share(usage.main_wait_seconds - before.usage.main_wait_seconds, now - before.time);

  note(entry.reading);
  if (entries_.size() == kEntriesKept) entries_.pop_front();
  entries_.push_back(entry);
  return timing;
}

double WorkerMeter::usual_step_seconds() const {
  if (step_seconds_.empty()) return 0;
  std::vector sorted(std::from_range, step_seconds_);
  const auto median = sorted.begin() + (std::ssize(sorted) - 1) / 2;
  std::ranges::nth_element(sorted, median);
  return *median;
}

void WorkerMeter::note(const Reading& reading) {
  if (reading.time >= newer_.time + kCpuSeconds) older_ = std::exchange(newer_, reading);
}

report::RankFigures WorkerMeter::figures(const std::optional<os::Usage>& usage, double now) {
  report::RankFigures figures;
  if (usage) {
    note({now, *usage});
    figures.cpu = share(usage->cpu_seconds - older_.usage.cpu_seconds, now - older_.time);
    figures.memory_bytes = usage->memory_bytes;
  }
  if (entries_.empty()) return figures;

  const Entry& first = entries_.front();
  const Entry& last = entries_.back();
  const double span = last.reading.time - first.reading.time;
  const double interval = entries_.size() > 1 ? span / static_cast<double>(entries_.size() - 1) : 1;
  // Until the next message is overdue, steps are taken to go on.
  const bool is_overdue = now - last.reading.time > kOverdue * interval;
  const double until = is_overdue ? now : last.reading.time;
  figures.steps = last.steps;
  figures.seconds_since_step = until - last.step_time;
  if (entries_.size() == 1) return figures;
  figures.steps_per_second =
      share(static_cast<double>(last.steps - first.steps), last.step_time - first.step_time);
  if (is_overdue) {
    figures.steps_per_second = std::min(*figures.steps_per_second, share(1, now - last.step_time));
  }

  double in_flight = 0;
  double weight = 0;
  for (const Entry& entry : entries_) {
    in_flight += entry.in_flight;
    weight += entry.weight;
  }
  // A collective may be in flight while the backward pass goes on, which is no wait.
  const auto busy = [](const Entry& entry) {
    return entry.reading.usage.main_seconds + entry.reading.usage.main_wait_seconds;
  };
  const double idle = last.spins ? 1 : std::max(0.0, 1 - share(busy(last) - busy(first), span));
  figures.wait_share = std::min(share(in_flight, weight), idle);
  return figures;
}

}  // namespace dtrain::agent
