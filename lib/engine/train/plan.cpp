#include <fmt/ranges.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/engine/train/job.hpp"

namespace dtrain::engine {
namespace {

constexpr size_t kNamesShown = 8;
constexpr size_t kClassesShown = 20;

std::string row(std::string_view title, std::string_view text) {
  return fmt::format("  {:<11}{}\n", title, text);
}

std::string describe_batches(const Batching& batching) {
  const int64_t last = batching.batch(batching.steps() - 1).count;
  return fmt::format("{} samples, as {} on {}, each of at most {}{}", batching.batch(0).count,
                     counted(batching.rounds(0), "round"), counted(batching.ranks, "worker"),
                     batching.micro_batch,
                     last < batching.batch(0).count ? fmt::format("; an epoch's last has {}", last) : "");
}

std::string describe_samples(const Split& split) {
  const Batch batch = split.load(std::span(split.indices).first(1), 0);
  std::string text = row("Samples", fmt::format("a batch of one is {}, with the target {}",
                                                batch.input.describe(), batch.target.describe()));
  std::vector<std::string> classes = split.dataset->classes();
  for (size_t label = 0; label < classes.size(); ++label) {
    classes[label] = fmt::format("{} {:?}", label, classes[label]);
  }
  return classes.empty() ? text : text + row("Classes", some_of(classes, kClassesShown));
}

std::string describe_groups(const Stage& stage) {
  std::string text;
  for (const ParameterGroup& group : stage.groups) {
    int64_t count = 0;
    std::vector<std::string> names;
    for (const size_t member : group.members) {
      count += stage.trainable[member].tensor.numel();
      names.push_back(stage.trainable[member].name);
    }
    text += row("Group",
                fmt::format("{}: {}; {}", group.label, counted(count, "parameter"), group.rule->describe()));
    text += row("", some_of(names, kNamesShown));
  }
  return stage.frozen.empty() ? text : text + row("Frozen", some_of(stage.frozen, kNamesShown));
}

std::string describe_rates(const Stage& stage, int64_t steps_per_epoch) {
  constexpr int64_t kIntervals = 10;
  constexpr int kBarLength = 30;
  const int64_t steps = stage.epochs * steps_per_epoch;
  std::map<int64_t, double> rates;
  double highest = 0;
  for (int64_t i = 0; i <= kIntervals; ++i) {
    const int64_t update = std::max<int64_t>(steps * i / kIntervals - 1, 0);
    const double rate =
        stage.schedule.rates({.updates = update, .epochs = update / steps_per_epoch}).back().lr;
    rates[stage.first_epoch * steps_per_epoch + update + 1] = rate;
    highest = std::max(highest, rate);
  }
  std::string text = row("Rate", stage.schedule.describe());
  if (std::ranges::all_of(rates, [&](const auto& entry) { return entry.second == highest; })) return text;
  for (const auto& [step, rate] : rates) {
    text += row("", fmt::format("step {:<8}{:<12.4g}{}", step, rate,
                                std::string(std::lround(rate / highest * kBarLength), '*')));
  }
  return text;
}

}  // namespace

std::string describe_plan(const Job& job, int ranks) {
  std::string text = fmt::format("{} is sound. The plan:\n", job.name);
  text += row("Output", job.output.native());
  text +=
      row("Data", fmt::format("{} to train on, {} to evaluate on", counted(job.data.train.size(), "sample"),
                              job.data.eval ? job.data.eval->size() : 0));
  text += describe_samples(job.data.train);
  text += row("Steps", fmt::format("{}: {} of {}", job.steps(), counted(job.epochs(), "epoch"),
                                   job.steps_per_epoch()));
  text += row("Batch", describe_batches(job.batching(ranks)));
  for (size_t i = 0; i < job.stages.size(); ++i) {
    const Stage& stage = job.stages[i];
    if (job.stages.size() > 1) text += fmt::format("Stage {}, {}:\n", i + 1, counted(stage.epochs, "epoch"));
    text += row("Loss", stage.objective.describe());
    text += describe_groups(stage);
    text += describe_rates(stage, job.steps_per_epoch());
  }
  for (const std::string& note : job.file->notes()) text += row("Note", note);
  return text;
}

}  // namespace dtrain::engine
