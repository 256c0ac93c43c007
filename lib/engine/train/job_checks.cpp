#include "job_checks.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include "dtrain/common/suggestions.hpp"
#include "dtrain/engine/parallel/blocks.hpp"
#include "dtrain/engine/train/evaluate.hpp"

namespace dtrain::engine {
namespace {

/// The evaluation metrics that the job acts on, each with the place that asks for it.
struct MetricUse {
  std::string metric;
  Options section;
  std::string key;
  const Stage* stage;
};

std::vector<MetricUse> metric_uses(const Job& job, const Options& root) {
  std::vector<MetricUse> uses;
  if (job.train.early_stopping) {
    uses.push_back(
        {job.train.early_stopping->metric, root.section("train"), "early_stopping", &job.stages.back()});
  }
  uses.push_back({job.checkpoint.best, root.section("checkpoint"), "best", &job.stages.back()});
  for (const Stage& stage : job.stages) {
    uses.push_back({stage.schedule.scheduler().metric(), root, "scheduler", &stage});
  }
  std::erase_if(uses, [](const MetricUse& use) { return use.metric.empty(); });
  return uses;
}

void check_sync_batch_norm(const Job& job, const Options& parallel) {
  bool found = false;
  for (const auto& module : job.model->modules()) {
    found = found || (module->as<Model>() != nullptr && module->as<Model>()->has_statistics());
    if (module->name().starts_with("torch::nn::BatchNorm")) {
      parallel.refuse("sync_batch_norm", "it cannot reach torch::nn's BatchNorm; use dtrain's in the model");
    }
  }
  if (!found) parallel.note("sync_batch_norm", "has nothing to do: the model has no BatchNorm");
  if (job.train.cuda_graph == true) {
    parallel.refuse("sync_batch_norm", "it cannot be combined with train.cuda_graph");
  }
}

void check_blocks(const Job& job, const Options& parallel) {
  if (!job.parallel.shards_parameters()) {
    if (parallel.has("blocks")) parallel.note("blocks", "has no effect without shard: parameters");
    return;
  }
  for (const std::string& pattern : job.parallel.blocks) {
    if (!find_blocks(*job.model, {pattern}).empty()) continue;
    parallel.refuse("blocks", fmt::format("{:?} matches no module that has parameters; {}", pattern,
                                          suggest(pattern, job.model->named_modules("", false).keys())));
  }
  if (find_blocks(*job.model, job.parallel.blocks).empty()) {
    parallel.note("shard",
                  "finds no list of layers, so each pass gathers the whole model. Name parallel.blocks");
  }
  if (job.train.cuda_graph == true) {
    parallel.refuse("shard", "parameters cannot be combined with train.cuda_graph");
  }
}

void check_metrics(const Job& job, const Options& root) {
  for (const MetricUse& use : metric_uses(job, root)) {
    std::vector<std::string> names = use.stage->objective->metrics().names();
    names.insert(names.begin(), "loss");
    if (std::ranges::contains(names, use.metric)) continue;
    use.section.refuse(use.key, fmt::format("this job has no {}; its loss and data give {}", use.metric,
                                            fmt::join(names, ", ")));
  }
}

/// A model that starts by flattening takes the same values in any order, and any model takes them at any
/// scale.
void compare_with_training(const Split& split, const Split& train, const Options& options) {
  const Tree own = split.first(1).input;
  const Tree trained = train.first(1).input;
  if (own.is_tensor() && trained.is_tensor() && own.tensor().sizes() != trained.tensor().sizes() &&
      std::ranges::is_permutation(own.tensor().sizes(), trained.tensor().sizes())) {
    options.note("", fmt::format("gives {}, but data.train gives {}; check their layout", own.describe(),
                                 trained.describe()));
  }
  const std::string values = split.dataset->describe_values();
  const std::string trained_values = train.dataset->describe_values();
  if (!values.empty() && !trained_values.empty() && values != trained_values) {
    options.note("",
                 fmt::format("is not read as data.train is: here {}, and there {}", values, trained_values));
  }
}

void label_outputs(Job& job, const Options& data, const Batch& batch) {
  const Metrics& metrics = job.stages.back().objective->metrics();
  job.labels.classes = job.data.classes;
  if (metrics.classes() == 0) return;
  if (interpreter() != nullptr || (batch.target.is_tensor() && batch.target.tensor().dim() > 1)) {
    job.labels.class_axis = metrics.task().class_axis;
  }
  if (data.has("classes") && std::ssize(job.data.classes) != metrics.classes()) {
    data.note("classes", fmt::format("has {} names, but the model has {} classes", job.data.classes.size(),
                                     metrics.classes()));
  }
}

}  // namespace

void check_combinations(const Job& job, const Options& root) {
  for (const MetricUse& use : metric_uses(job, root)) {
    if (!job.data.eval) use.section.refuse(use.key, "it acts on evaluations, so the job needs data.eval");
  }
  if (job.train.eval_every && !job.data.eval) {
    root.section("train").refuse("eval_every", "the job has no data.eval");
  }
  if (!root.sound()) return;
  if (job.steps_per_epoch() == 0) {
    root.section("data").section("train").refuse("drop_last", "no full batch would be left");
  }
  if (job.teacher &&
      std::ranges::none_of(job.stages, [](const Stage& stage) { return stage.objective->uses_teacher(); })) {
    root.refuse("teacher", "no loss uses it; add a KDLoss, or a loss whose target is teacher");
  }
  if (job.model->insists_on_sharing() && !job.parallel.sync_batch_norm) {
    root.section("parallel").refuse("sync_batch_norm", "the model has a SyncBatchNorm, so set this to true");
  }
  check_blocks(job, root.section("parallel"));
  if (job.parallel.sync_batch_norm) check_sync_batch_norm(job, root.section("parallel"));
}

void try_out(Job& job, const Options& root) try {
  const Options data = root.section("data");
  job.model->eval();
  const Batch batch = job.data.train.first(2);
  for (const Stage& stage : job.stages) {
    fit_objective(*stage.objective, job.data.train);
    try_samples(*stage.objective, job.data.train, data.where("train"));
    if (job.data.eval) try_samples(*stage.objective, *job.data.eval, data.where("eval"));
  }
  if (job.data.test) try_samples(*job.stages.back().objective, *job.data.test, data.where("test"));
  if (job.data.eval) compare_with_training(*job.data.eval, job.data.train, data.section("eval"));
  if (job.data.test) compare_with_training(*job.data.test, job.data.train, data.section("test"));
  check_metrics(job, root);
  label_outputs(job, data, batch);
} catch (const c10::Error& error) {
  throw UsageError("{}: it does not fit the data: {}", root.where("model"), error.what_without_backtrace());
} catch (const Error& error) {
  throw UsageError("{}", error.what());
}

}  // namespace dtrain::engine
