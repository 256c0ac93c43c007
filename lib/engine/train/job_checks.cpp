#include "job_checks.hpp"

#include <algorithm>

#include "dtrain/engine/models/batch_norm.hpp"
#include "evaluation.hpp"

namespace dtrain::engine {
namespace {

/// The evaluation metrics that the job acts on, each with the place that asks for it.
struct MetricUse {
  std::string metric;
  Options section;
  std::string key;
};

std::vector<MetricUse> metric_uses(const Job& job, const Options& root) {
  std::vector<MetricUse> uses;
  if (job.train.early_stopping) {
    uses.push_back({job.train.early_stopping->metric, root.section("train"), "early_stopping"});
  }
  uses.push_back({job.checkpoint.best, root.section("checkpoint"), "best"});
  for (const Stage& stage : job.stages) {
    uses.push_back({stage.schedule.scheduler().metric(), root, "scheduler"});
  }
  std::erase_if(uses, [](const MetricUse& use) { return use.metric.empty(); });
  return uses;
}

void check_sync_batch_norm(const Job& job, const Options& parallel) {
  bool found = false;
  for (const auto& module : job.model->modules()) {
    found = found || module->as<BatchNorm>() != nullptr;
    if (module->name().starts_with("torch::nn::BatchNorm")) {
      parallel.refuse("sync_batch_norm", "it cannot reach torch::nn's BatchNorm; use dtrain's in the model");
    }
  }
  if (!found) parallel.note("sync_batch_norm", "has nothing to do: the model has no BatchNorm");
  if (job.train.cuda_graph) parallel.refuse("sync_batch_norm", "it cannot be combined with train.cuda_graph");
}

void try_extremes(const Job& job, const Split& split, const std::string& where) {
  for (const int64_t index : split.dataset->extremes()) {
    const Batch batch = split.load(std::array{index, index}, 0);  // Twice, since BatchNorm may need two.
    try {
      for (const Stage& stage : job.stages) stage.objective(batch, at::kFloat);
    } catch (const Error& error) {
      throw UsageError("{}: {}: {}", where, split.dataset->describe(index), error.what());
    }
  }
}

}  // namespace

void check_combinations(const Job& job, const Options& root) {
  for (const MetricUse& use : metric_uses(job, root)) {
    if (!job.data.eval) use.section.refuse(use.key, "it acts on evaluations, so the job needs data.eval");
  }
  if (!root.sound()) return;
  if (job.steps_per_epoch() == 0) {
    root.section("data").section("train").refuse("drop_last", "no full batch would be left");
  }
  if (job.teacher &&
      std::ranges::none_of(job.stages, [](const Stage& stage) { return stage.objective.uses_teacher(); })) {
    root.refuse("teacher", "no loss uses it; add a KDLoss, or a loss whose target is teacher");
  }
  if (job.parallel.sync_batch_norm) check_sync_batch_norm(job, root.section("parallel"));
}

void try_out(const Job& job, const Options& root) try {
  const at::NoGradGuard no_grad;
  const auto first_of = [](const Split& split) {
    return split.load(std::span(split.indices).first(std::min<size_t>(split.indices.size(), 2)), 0);
  };
  job.model->eval();
  const Batch batch = first_of(job.data.train);
  for (const Stage& stage : job.stages) stage.objective(batch, at::kFloat);
  try_extremes(job, job.data.train, root.section("data").where("train"));
  if (!job.data.eval) return;
  const Batch held_out = first_of(*job.data.eval);
  if (job.data.eval->dataset != job.data.train.dataset) {
    try_extremes(job, *job.data.eval, root.section("data").where("eval"));
  }
  if (classifies(job.stages.back().objective(held_out, at::kFloat).output, held_out.target)) return;
  for (const MetricUse& use : metric_uses(job, root)) {
    if (use.metric == "accuracy") {
      use.section.refuse(use.key, "this job has no accuracy, since it does not classify");
    }
  }
} catch (const c10::Error& error) {
  throw UsageError("{}: it does not fit the data: {}", root.where("model"), error.what_without_backtrace());
} catch (const Error& error) {
  throw UsageError("{}", error.what());
}

}  // namespace dtrain::engine
