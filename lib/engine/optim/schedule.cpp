#include "dtrain/engine/optim/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace dtrain::engine {
namespace {

constexpr Range kTicks{0, 1e15};
constexpr Range kLength{1, 1e15};

double cosine_between(double start, double end, double progress) {
  return end + (start - end) / 2 * (std::cos(std::numbers::pi * progress) + 1);
}

std::vector<double> for_each_group(const Options& options, const std::string& key,
                                   std::optional<double> fallback, const ScheduleSpan& span,
                                   Range range = {}) {
  const size_t groups = span.base_rates.size();
  std::vector<double> values = options.numbers(key, range, !fallback);
  if (values.size() > 1 && values.size() != groups) {
    options.refuse(key, fmt::format("it has {} values for {} parameter groups", values.size(), groups));
  }
  values.resize(groups, values.empty() ? *fallback : values.front());
  return values;
}

/// Whether a scheduler counts updates or epochs.
class Interval {
 public:
  Interval(const Options& options, const std::string& usual, const ScheduleSpan& span)
      : steps_(options.choice("interval", usual, {"step", "epoch"}) == "step") {
    if (steps_ || !span.given_in_steps || options.has("interval")) return;
    if (span.epochs() == 1) {  // It would never move.
      steps_ = true;
      options.identify("interval", "step");
    } else {
      options.note(
          "", fmt::format("counts epochs, of which there are {}. Set its interval to step to count steps",
                          span.epochs()));
    }
  }

  double tick(const SchedulePosition& position) const {
    return static_cast<double>(steps_ ? position.updates : position.epochs);
  }
  int64_t length(const ScheduleSpan& span) const { return steps_ ? span.steps : span.epochs(); }

 private:
  bool steps_;
};

/// A rate that follows from the group's base rate and the tick.
class Curve : public Scheduler {
 public:
  using Formula = std::function<double(double base, double tick)>;

  Curve(Interval interval, const ScheduleSpan& span, Formula formula)
      : interval_(interval), base_rates_(span.base_rates), formula_(std::move(formula)) {}

  Rate rate(size_t group, const SchedulePosition& position) const override {
    return {formula_(base_rates_[group], interval_.tick(position))};
  }

 private:
  Interval interval_;
  std::vector<double> base_rates_;
  Formula formula_;
};

std::shared_ptr<Scheduler> by_epoch(const Options& options, const ScheduleSpan& span,
                                    Curve::Formula formula) {
  return std::make_shared<Curve>(Interval(options, "epoch", span), span, std::move(formula));
}

std::shared_ptr<Scheduler> step_lr(const Options& options, const ScheduleSpan& span) {
  const auto size = static_cast<double>(options.integer("step_size", kRequired, kLength));
  return by_epoch(options, span, [size, gamma = options.number("gamma", 0.1)](double base, double tick) {
    return base * std::pow(gamma, std::floor(tick / size));
  });
}

std::shared_ptr<Scheduler> multi_step_lr(const Options& options, const ScheduleSpan& span) {
  const auto milestones = options.integers("milestones", kTicks, /*required=*/true);
  return by_epoch(
      options, span, [milestones, gamma = options.number("gamma", 0.1)](double base, double tick) {
        const auto passed = [&](int64_t milestone) { return static_cast<double>(milestone) <= tick; };
        return base * std::pow(gamma, std::ranges::count_if(milestones, passed));
      });
}

std::shared_ptr<Scheduler> exponential_lr(const Options& options, const ScheduleSpan& span) {
  return by_epoch(options, span, [gamma = options.number("gamma", kRequired)](double base, double tick) {
    return base * std::pow(gamma, tick);
  });
}

std::shared_ptr<Scheduler> linear_lr(const Options& options, const ScheduleSpan& span) {
  const double start = options.number("start_factor", 1.0 / 3, kFraction);
  const double end = options.number("end_factor", 1, kFraction);
  const auto length = static_cast<double>(options.integer("total_iters", 5, kLength));
  return by_epoch(options, span, [=](double base, double tick) {
    return base * std::lerp(start, end, std::min(tick / length, 1.0));
  });
}

std::shared_ptr<Scheduler> cosine_annealing_lr(const Options& options, const ScheduleSpan& span) {
  const int64_t length = options.integer("T_max", Interval(options, "epoch", span).length(span), kLength);
  options.identify("T_max", std::to_string(length));
  return by_epoch(options, span, [length, least = options.number("eta_min", 0)](double base, double tick) {
    return cosine_between(base, least, tick / static_cast<double>(length));
  });
}

class OneCycle : public Scheduler {
 public:
  OneCycle(const Options& options, const ScheduleSpan& span)
      : interval_(options, "step", span),
        peaks_(for_each_group(options, "max_lr", kRequired, span, kPositive)),
        start_divisor_(options.number("div_factor", 25, kPositive)),
        end_divisor_(options.number("final_div_factor", 1e4, kPositive)),
        linear_(options.choice("anneal_strategy", "cos", {"cos", "linear"}) == "linear") {
    if (options.flag("cycle_momentum", true)) {
      low_momenta_ = for_each_group(options, "base_momentum", 0.85, span, {0.001, 0.9999});
      high_momenta_ = for_each_group(options, "max_momentum", 0.95, span, {0.001, 0.9999});
    }
    agree(options, "total_steps", interval_.length(span));
    agree(options, "epochs", span.epochs());
    agree(options, "steps_per_epoch", span.steps_per_epoch);
    options.identify("total_steps", std::to_string(interval_.length(span)));
    const auto length = static_cast<double>(interval_.length(span));
    const double rise = options.number("pct_start", 0.3, kFraction) * length - 1;
    phase_ends_ = options.flag("three_phase", false) ? std::vector{rise, 2 * rise, length - 1}
                                                     : std::vector{rise, length - 1};
  }

  Rate rate(size_t group, const SchedulePosition& position) const override {
    const double tick = interval_.tick(position);
    const double start = peaks_[group] / start_divisor_;
    Rate rate{follow(start, peaks_[group], start / end_divisor_, tick)};
    if (!high_momenta_.empty()) {
      rate.momentum = follow(high_momenta_[group], low_momenta_[group], high_momenta_[group], tick);
    }
    return rate;
  }

  bool ignores_base_rates() const override { return true; }

 private:
  static void agree(const Options& options, const std::string& key, int64_t planned) {
    const int64_t given = options.integer(key, planned, kLength);
    if (given == planned || !options.sound()) return;
    options.refuse(
        key, fmt::format("it is {}, but the plan has {}; leave it out to follow the plan", given, planned));
  }

  /// From `start` to `turn`, with three phases back to `start`, and on to `end`.
  double follow(double start, double turn, double end, double tick) const {
    const std::array levels{start, turn, phase_ends_.size() == 3 ? start : end, end};
    size_t phase = 0;
    while (phase + 1 < phase_ends_.size() && tick > phase_ends_[phase]) ++phase;
    const double begin = phase == 0 ? 0 : phase_ends_[phase - 1];
    const double progress = phase_ends_[phase] == begin ? 1 : (tick - begin) / (phase_ends_[phase] - begin);
    return linear_ ? std::lerp(levels[phase], levels[phase + 1], progress)
                   : cosine_between(levels[phase], levels[phase + 1], progress);
  }

  Interval interval_;
  std::vector<double> peaks_;
  double start_divisor_;
  double end_divisor_;
  bool linear_;
  std::vector<double> low_momenta_, high_momenta_;
  std::vector<double> phase_ends_;
};

class ReduceOnPlateau : public Scheduler {
 public:
  ReduceOnPlateau(const Options& options, const ScheduleSpan& span)
      : base_rates_(span.base_rates),
        least_rates_(for_each_group(options, "min_lr", 0, span)),
        sign_(options.choice("mode", "min", {"min", "max"}) == "min" ? -1 : 1),
        relative_(options.choice("threshold_mode", "rel", {"rel", "abs"}) == "rel"),
        threshold_(options.number("threshold", 1e-4)),
        factor_(options.number("factor", 0.1, {0, 0.9999})),
        eps_(options.number("eps", 1e-8)),
        patience_(options.integer("patience", 10, kTicks)),
        cooldown_(options.integer("cooldown", 0, kTicks)) {
    options.choice("interval", "epoch", {"epoch"});
  }

  Rate rate(size_t group, const SchedulePosition& position) const override {
    return {position.lowered_rates.empty() ? base_rates_[group] : position.lowered_rates.at(group)};
  }

  std::string metric() const override { return sign_ < 0 ? "loss" : "accuracy"; }

  void observe(double metric, SchedulePosition& position) const override {
    const auto& best = position.best;
    const bool better = !best || sign_ * (metric - *best) > threshold_ * (relative_ ? *best : 1);
    if (better && std::isfinite(metric)) position.best = metric;
    position.bad_epochs = better || position.cooldown > 0 ? 0 : position.bad_epochs + 1;
    if (position.cooldown > 0) --position.cooldown;
    if (position.bad_epochs <= patience_) return;
    if (position.lowered_rates.empty()) position.lowered_rates = base_rates_;
    for (size_t group = 0; group < base_rates_.size(); ++group) {
      double& rate = position.lowered_rates[group];
      const double lowered = std::max(rate * factor_, least_rates_[group]);
      if (rate - lowered > eps_) rate = lowered;
    }
    position.cooldown = cooldown_;
    position.bad_epochs = 0;
  }

 private:
  std::vector<double> base_rates_, least_rates_;
  double sign_;  ///< Of an improvement.
  bool relative_;
  double threshold_, factor_, eps_;
  int64_t patience_, cooldown_;
};

class Constant : public Scheduler {
 public:
  explicit Constant(const ScheduleSpan& span) : rates_(span.base_rates) {}
  Rate rate(size_t group, const SchedulePosition&) const override { return {rates_[group]}; }

 private:
  std::vector<double> rates_;
};

}  // namespace

Registry<Scheduler, const ScheduleSpan&>& schedulers() {
  using Schedulers = Registry<Scheduler, const ScheduleSpan&>;
  static Schedulers registry{
      {"CosineAnnealingLR", cosine_annealing_lr},
      {"ExponentialLR", exponential_lr},
      {"LinearLR", linear_lr},
      {"MultiStepLR", multi_step_lr},
      {"OneCycleLR", Schedulers::construct<OneCycle>},
      {"ReduceLROnPlateau", Schedulers::construct<ReduceOnPlateau>},
      {"StepLR", step_lr},
  };
  return registry;
}

Schedule::Schedule(const Options& options, const ScheduleSpan& span)
    : scheduler_(options.has("type") ? schedulers().make(options, span) : nullptr),
      type_(scheduler_ ? options.peek("type") : "constant"),
      groups_(span.base_rates.size()) {
  if (!scheduler_) scheduler_ = std::make_shared<Constant>(span);
  if (!options.has("warmup")) return;
  const Options warmup = options.section("warmup");
  warmup_steps_ = warmup.integer("steps", kRequired, kLength);
  warmup_start_ = warmup.number("start_factor", 1.0 / 3, kFraction);
}

std::vector<Rate> Schedule::rates(const SchedulePosition& position) const {
  std::vector<Rate> rates;
  for (size_t group = 0; group < groups_; ++group) {
    Rate& rate = rates.emplace_back(scheduler_->rate(group, position));
    if (position.updates < warmup_steps_) {
      rate.lr *= std::lerp(warmup_start_, 1.0,
                           static_cast<double>(position.updates) / static_cast<double>(warmup_steps_));
    }
  }
  return rates;
}

std::string Schedule::describe() const {
  return warmup_steps_ == 0 ? type_ : fmt::format("{}, warming up for {} steps", type_, warmup_steps_);
}

}  // namespace dtrain::engine
