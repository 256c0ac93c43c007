#include <fmt/ranges.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/engine/checkpoint/output_folder.hpp"
#include "dtrain/engine/parallel/blocks.hpp"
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

std::string describe_samples(const Data& data) {
  const Batch batch = data.train.first(1);
  std::string text = row("Samples", fmt::format("a batch of one is {}, with the target {}",
                                                batch.input.describe(), batch.target.describe()));
  if (const std::string values = data.train.dataset->describe_values(); !values.empty()) {
    text += row("", values);
  }
  std::vector<std::string> classes = data.classes;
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
      count += stage.trainable->parameters()[member].tensor.numel();
      names.push_back(stage.trainable->parameters()[member].name);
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
  std::map<int64_t, double> rates;
  double highest = 0;
  for (int64_t i = 0; i <= kIntervals; ++i) {
    const int64_t update = std::max<int64_t>(stage.steps * i / kIntervals - 1, 0);
    const double rate =
        stage.schedule.rates({.updates = update, .epochs = update / steps_per_epoch}).back().lr;
    rates[stage.first_step + update + 1] = rate;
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

std::string describe_length(int64_t steps, int64_t steps_per_epoch) {
  if (steps % steps_per_epoch == 0) return counted(steps / steps_per_epoch, "epoch");
  return fmt::format("{:.3g} epochs", static_cast<double>(steps) / static_cast<double>(steps_per_epoch));
}

std::string describe_evaluations(const Job& job) {
  std::vector<std::string> names = job.stages.back().objective->metrics().names();
  names.insert(names.begin(), "loss");
  const auto& every = job.train.eval_every;
  return fmt::format("{}, after {}", fmt::join(names, ", "),
                     every ? "every " + counted(*every, "step") : "each epoch");
}

}  // namespace

std::string describe_plan(const Job& job, int ranks) {
  check_output(job.output, job.identity);
  require_room(job.output, job.checkpoint_bytes());
  std::string text = fmt::format("{} is sound. The plan:\n", job.name);
  text += row("Output", job.output.native());
  text +=
      row("Data", fmt::format("{} to train on, {} to evaluate on{}", counted(job.data.train.size, "sample"),
                              job.data.eval ? job.data.eval->size : 0,
                              job.data.test ? fmt::format(", {} to test on", job.data.test->size) : ""));
  text += describe_samples(job.data);
  text +=
      row("Steps", fmt::format("{}: {} of {}", job.steps(),
                               describe_length(job.steps(), job.steps_per_epoch()), job.steps_per_epoch()));
  text += row("Batch", describe_batches(job.batching(ranks)));
  if (job.parallel.shards_parameters()) {
    const auto blocks = find_blocks(*job.model, job.parallel.blocks);
    text += row(
        "Blocks",
        some_of(blocks | std::views::transform(&Block::name) | std::ranges::to<std::vector>(), kNamesShown));
  }
  for (size_t i = 0; i < job.stages.size(); ++i) {
    const Stage& stage = job.stages[i];
    if (job.stages.size() > 1) {
      text += fmt::format("Stage {}, {}:\n", i + 1, describe_length(stage.steps, job.steps_per_epoch()));
    }
    text += row("Loss", stage.objective->describe());
    text += describe_groups(stage);
    text += describe_rates(stage, job.steps_per_epoch());
  }
  if (job.data.eval) text += row("Metrics", describe_evaluations(job));
  for (const std::string& note : job.file->notes()) text += row("Note", note);
  return text;
}

}  // namespace dtrain::engine
