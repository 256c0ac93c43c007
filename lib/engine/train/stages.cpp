#include "stages.hpp"

#include <algorithm>
#include <set>

#include "dtrain/engine/config/patterns.hpp"

namespace dtrain::engine {
namespace {

/// Names what the schedule takes out of the optimizer's hands.
void note_takeovers(const Stage& stage, const Options& optimizer) {
  const std::vector<Rate> rates = stage.schedule.rates({});
  const std::string remark = "is taken over by " + stage.schedule.describe();
  for (size_t i = 0; i < stage.groups.size(); ++i) {
    const std::string momentum = stage.groups[i].rule->momentum_key();
    for (const Options& options : {optimizer, stage.groups[i].options}) {
      if (stage.schedule.scheduler().ignores_base_rates() && options.has("lr")) options.note("lr", remark);
      if (!rates[i].momentum || !options.has(momentum)) continue;
      options.note(momentum, remark + (momentum == "betas" ? ", in its first value" : ""));
    }
  }
}

/// Where each part of a stage is set: in the stage itself, or else for the whole job.
struct StageSources {
  Options epochs, frozen, loss, optimizer, scheduler;
};

Stage read_stage(const Job& job, const StageSources& sources) {
  const int64_t epochs = sources.epochs.integer("epochs", kRequired, {1, 1e7});
  const auto patterns = read_patterns(sources.frozen, "frozen", job.model.get());
  std::vector<NamedParameter> trainable;
  std::vector<std::string> frozen;
  std::set<const void*> seen;  // Tied weights have several names.
  if (job.model) {
    for (const auto& item : job.model->named_parameters()) {
      if (!item.value().defined() || !seen.insert(item.value().unsafeGetTensorImpl()).second) continue;
      if (any_covers(patterns, item.key()) || !item.value().requires_grad()) {
        frozen.push_back(item.key());
      } else {
        trainable.push_back({item.key(), item.value()});
      }
    }
    if (trainable.empty()) {
      sources.frozen.refuse(frozen.empty() ? "" : "frozen",
                            "the optimizer would have no parameter to train, only frozen ones or none");
    }
  }
  const Options optimizer = sources.optimizer.section("optimizer");
  auto groups = read_parameter_groups(optimizer, trainable, frozen);
  ScheduleSpan span{.epochs = epochs, .steps_per_epoch = std::max<int64_t>(job.steps_per_epoch(), 1)};
  for (const ParameterGroup& group : groups) span.base_rates.push_back(group.rule->base_rate());
  Stage stage{.first_epoch = job.stages.empty() ? 0 : job.epochs(),
              .epochs = epochs,
              .trainable = std::move(trainable),
              .frozen = std::move(frozen),
              .objective = {sources.loss, job.model, job.teacher},
              .groups = std::move(groups),
              .schedule = {sources.scheduler.section("scheduler"), span}};
  note_takeovers(stage, optimizer);
  return stage;
}

}  // namespace

void read_stages(Job& job, const Options& root) {
  const Options train = root.section("train");
  const Options model = root.section("model");
  const std::vector<Options> stages = root.sections("stages");
  if (stages.empty()) {
    job.stages.push_back(read_stage(job, {train, model, root, root, root}));
    return;
  }
  if (train.has("epochs")) train.refuse("epochs", "with stages, each stage gives its own epochs");
  const auto source = [&](const Options& stage, const Options& whole, const std::string& key) {
    if (whole.has(key) && std::ranges::all_of(stages, [&](const Options& other) { return other.has(key); })) {
      whole.refuse(key, "every stage has its own, so this one would never be used");
    }
    return stage.has(key) || !whole.has(key) ? stage : whole;
  };
  for (const Options& stage : stages) {
    job.stages.push_back(
        read_stage(job, {stage, source(stage, model, "frozen"), source(stage, root, "loss"),
                         source(stage, root, "optimizer"), source(stage, root, "scheduler")}));
  }
}

}  // namespace dtrain::engine
