#include "scheduler.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include <fmt/ranges.h>

namespace dtrain::sweep {
namespace {

constexpr int64_t kReduction = 4;
constexpr size_t kMostPoints = 256;
constexpr size_t kMostOtherNames = 20;

}  // namespace

TrialScheduler::TrialScheduler(Goal goal, std::vector<Trial> trials)
    : goal_(std::move(goal)), trials_(std::move(trials)), chosen_(goal_.metrics.size()) {
  for (const Trial& trial : trials_) note(trial);
}

void TrialScheduler::note(const Trial& trial) {
  for (size_t place = 0; place < chosen_; ++place) {
    if (trial.curves.contains(goal_.metrics[place])) chosen_ = place;
  }
  if (trial.state == Trial::State::kFinished && !first_finished_) first_finished_ = &trial - trials_.data();
}

std::optional<size_t> TrialScheduler::start_next() {
  while (next_ < trials_.size() && trials_[next_].state != Trial::State::kWaiting) ++next_;
  if (next_ == trials_.size() || lacks_metric_) return std::nullopt;
  trials_[next_].state = Trial::State::kRunning;
  return next_;
}

bool TrialScheduler::append(Curve& curve, int64_t step, Value value) const {
  curve.last = value;
  if (curve.reports++ % curve.spacing == 0 && value) curve.points.emplace_back(step, *value);
  if (curve.points.size() > kMostPoints) {
    curve.points = curve.points | std::views::stride(2) | std::ranges::to<std::vector>();
    curve.spacing *= 2;
  }
  int64_t rung = goal_.grace.value_or(1);
  for (size_t passed = 0; passed < curve.at_rungs.size(); ++passed) rung *= kReduction;
  if (curve.reports == rung) curve.at_rungs.push_back(value);
  return curve.reports == rung;
}

bool TrialScheduler::add(size_t index, const channel::Scores& scores) {
  Trial& trial = trials_[index];
  trial.steps = scores.step;
  std::set<std::string> at_rung;
  for (const auto& [name, value] : scores.values) {
    if (!std::ranges::contains(goal_.metrics, name)) {
      if (other_names_.size() < kMostOtherNames) other_names_.insert(name);
    } else if (append(trial.curves[name], scores.step, value)) {
      at_rung.insert(name);
    }
  }
  note(trial);
  if (!goal_.stops_early || !at_rung.contains(metric())) return false;

  // The reports of a whole trial: by its own account, or else as many as the first that finished made.
  const Curve& curve = curve_of(trial);
  std::optional<double> whole;
  if (first_finished_) whole = curve_of(trials_[*first_finished_]).reports;
  const auto reports = static_cast<double>(curve.reports);
  if (scores.total_steps > 0 && scores.step > 0) {
    whole = reports * static_cast<double>(scores.total_steps) / static_cast<double>(scores.step);
  }
  if (whole == reports) return false;
  const bool is_telling = goal_.grace || (whole && reports * kReduction * kReduction >= *whole);
  return is_telling && is_behind(curve);
}

bool TrialScheduler::is_behind(const Curve& curve) const {
  const size_t rung = curve.at_rungs.size() - 1;
  int64_t reached = 0;
  int64_t ahead = 0;
  for (const Trial& other : trials_) {
    const std::vector<Value>& theirs = curve_of(other).at_rungs;
    if (theirs.size() <= rung) continue;
    ++reached;
    if (is_better(theirs[rung], curve.last)) ++ahead;
  }
  return !curve.last || ahead * kReduction >= reached;
}

void TrialScheduler::end(size_t index, Trial::State state, double seconds, std::string cause) {
  Trial& trial = trials_[index];
  if (state == Trial::State::kFinished && curve_of(trial).reports == 0) {
    lacks_metric_ = chosen_ == goal_.metrics.size();
    const std::string wanted = lacks_metric_ ? fmt::to_string(fmt::join(goal_.metrics, " or ")) : metric();
    state = Trial::State::kFailed;
    cause = other_names_.empty() || !lacks_metric_
                ? fmt::format("it reported no {}. Have rank 0 call dtrain.log({}=...)", wanted,
                              lacks_metric_ ? goal_.metrics.front() : wanted)
                : fmt::format("it reported no {}. Give --metric one of {}", wanted,
                              fmt::join(other_names_, ", "));
  }
  trial.state = state;
  trial.seconds = seconds;
  trial.cause = std::move(cause);
  note(trial);
}

void TrialScheduler::requeue(size_t index) {
  trials_[index] = {trials_[index].point};
  next_ = std::min(next_, index);
}

const Curve& TrialScheduler::curve_of(const Trial& trial) const {
  static const Curve kNone;
  const auto found = trial.curves.find(metric());
  return found == trial.curves.end() ? kNone : found->second;
}

Value TrialScheduler::value_of(const Trial& trial) const { return curve_of(trial).last; }

bool TrialScheduler::is_better(Value one, Value other) const {
  return one && (!other || (goal_.maximise ? *one > *other : *one < *other));
}

std::vector<size_t> TrialScheduler::ranking() const {
  const auto tier = [&](const Trial& trial) {
    const bool was_stopped = trial.state == Trial::State::kStopped;
    return std::pair(trial.state, was_stopped ? -std::ssize(curve_of(trial).at_rungs) : 0);
  };
  std::vector<size_t> order(trials_.size());
  std::ranges::iota(order, 0);
  std::ranges::stable_sort(order, [&](size_t first, size_t second) {
    const Trial& one = trials_[first];
    const Trial& other = trials_[second];
    return tier(one) != tier(other) ? tier(one) < tier(other) : is_better(value_of(one), value_of(other));
  });
  return order;
}

std::optional<size_t> TrialScheduler::best() const {
  const size_t first = ranking().front();
  const bool counts = trials_[first].state <= Trial::State::kStopped && value_of(trials_[first]);
  return counts ? std::optional(first) : std::nullopt;
}

}  // namespace dtrain::sweep
