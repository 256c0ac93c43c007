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
  Options length, frozen, loss, optimizer, scheduler;
};

ScheduleSpan read_length(const Options& options, int64_t steps_per_epoch) {
  const bool in_epochs = options.has("epochs");
  const bool in_steps = options.has("steps");
  if (in_epochs && in_steps) {
    options.refuse("steps", "give this or epochs, not both; epochs=null removes that");
  }
  if (!in_epochs && !in_steps) options.refuse("epochs", "this key is required, or else steps");
  int64_t steps = steps_per_epoch;
  if (in_epochs) steps *= options.integer("epochs", kRequired, {1, 1e7});
  if (in_steps) steps = options.integer("steps", kRequired, kSteps);
  return {.steps = steps, .steps_per_epoch = steps_per_epoch, .given_in_steps = in_steps};
}

Stage read_stage(const Job& job, const StageSources& sources) {
  ScheduleSpan span = read_length(sources.length, std::max<int64_t>(job.steps_per_epoch(), 1));
  const auto patterns =
      read_patterns(sources.frozen, "frozen",
                    job.model ? job.model->named_parameters().keys() : std::vector<std::string>());
  std::vector<NamedParameter> trainable;
  std::vector<std::string> frozen;
  std::set<const void*> seen;  // Tied weights have several names.
  if (job.model) {
    for (const auto& item : job.model->named_parameters()) {
      if (!item.value().defined() || !seen.insert(item.value().unsafeGetTensorImpl()).second) continue;
      if (any_covers(patterns, item.key()) || !item.value().requires_grad()) {
        frozen.push_back(item.key());
      } else if (item.value().scalar_type() != at::kFloat) {
        throw UsageError(
            "the parameter {} is {}. Build the model in fp32, as with dtype: float32, and set "
            "train.precision",
            item.key(), Tree(item.value()).describe());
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
  for (const ParameterGroup& group : groups) span.base_rates.push_back(group.rule->base_rate());
  const auto objective = std::make_shared<Objective>(sources.loss, job.model, job.teacher);
  Stage stage{.first_step = job.stages.empty() ? 0 : job.steps(),
              .steps = span.steps,
              .objective = objective,
              .trainable = make_trainable({job.model, job.teacher, objective, std::move(trainable),
                                           job.train.precision, job.train.channels_last}),
              .frozen = std::move(frozen),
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
  for (const char* length : {"epochs", "steps"}) {
    if (train.has(length)) train.refuse(length, "with stages, each stage gives its own epochs or steps");
  }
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
