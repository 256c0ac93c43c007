#include "dtrain/engine/train/job.hpp"

#include <algorithm>

#include "dtrain/engine/checkpoint/output_folder.hpp"
#include "dtrain/engine/core/spill.hpp"
#include "job_checks.hpp"
#include "stages.hpp"

namespace dtrain::engine {
namespace {

using Datasets = std::map<std::string, std::shared_ptr<Dataset>>;

/// Those that the training reads, by their sections' names.
Datasets datasets_of(const Data& data) {
  Datasets datasets;
  if (data.train.dataset) datasets["data.train"] = data.train.dataset;
  if (data.eval && data.eval->dataset && data.eval->dataset != data.train.dataset) {
    datasets["data.eval"] = data.eval->dataset;
  }
  return datasets;
}

Settings fingerprints(const Datasets& datasets, Settings (Dataset::*of)() const) {
  Settings all;
  for (const auto& [section, dataset] : datasets) {
    for (const auto& [key, value] : ((*dataset).*of)()) all[fmt::format("{}.{}", section, key)] = value;
  }
  return all;
}

/// Returns the checksums of their weights.
Settings read_models(Job& job, const Options& root) {
  std::optional<SpillAllocation> allocation;
  Settings weights;
  if (root.has("teacher")) {
    job.teacher = build_model(root.section("teacher"), job.seed);
    weights["teacher.weights"] = load_teacher(root.section("teacher"), job.teacher);
  }
  const Options model = root.section("model");
  if (job.parallel.shards_parameters()) allocation.emplace();
  job.model = build_model(model, job.seed);
  for (const Tensor& parameter : job.model&& allocation ? job.model->parameters() : std::vector<Tensor>()) {
    parameter.set_data(spilled(parameter));
  }
  if (has_weights(model)) weights["model.weights"] = load_weights(model, job.model);
  if (job.model && job.model->takes_tokens()) job.data.expect_tokens();
  return weights;
}

}  // namespace

Identity identify(const JobFile& file, const Settings& weights, const Data& data) {
  Settings settings = file.settings();
  settings.insert(weights.begin(), weights.end());
  const Datasets datasets = datasets_of(data);
  for (const auto& [section, dataset] : datasets) {
    settings[section + ".samples"] = std::to_string(dataset->size());
  }
  return Identity(std::move(settings), fingerprints(datasets, &Dataset::fingerprints),
                  [datasets] { return fingerprints(datasets, &Dataset::sampled_fingerprints); });
}

Job Job::load(const JobSource& source) {
  Job job{.file = std::make_shared<JobFile>(source), .name = source.path.stem()};
  const Options root = job.file->root();
  job.seed = root.integer("seed", 0, {});
  job.train = TrainOptions::read(root.section("train"));
  job.parallel = ParallelOptions::read(root.section("parallel"), job.train.on_gpu);
  job.checkpoint = CheckpointOptions::read(root.section("checkpoint"));
  job.data = Data::read(root.section("data"), job.seed, job.train.channels_last, {});
  job.data.start_pipelines(job.train.threads(job.data));  // Before the model, which they need no copy of.
  std::optional<SpillEviction> eviction;
  if (job.parallel.shards_parameters()) eviction.emplace();
  Settings checksums = read_models(job, root);
  read_stages(job, root);
  check_combinations(job, root);
  if (root.has("output")) job.output = root.path("output");
  job.file->check();

  try_out(job, root);
  job.file->check();
  if (interpreter() != nullptr) checksums.merge(interpreter()->sources());
  job.identity = identify(*job.file, checksums, job.data);
  if (!root.has("output")) job.output = default_output(job.name, job.identity);
  return job;
}

int64_t Job::samples() const {
  return data.train.size - (data.drop_last ? data.train.size % train.global_batch : 0);
}

const Stage& Job::stage_after(int64_t step) const {
  return *std::prev(std::ranges::upper_bound(stages, std::max<int64_t>(step, 0), {}, &Stage::first_step));
}

bool Job::evaluates_regularly_after(int64_t step) const {
  return data.eval && step % train.eval_every.value_or(steps_per_epoch()) == 0;
}

bool Job::pauses_after(int64_t step) const {
  return step % steps_per_epoch() == 0 || evaluates_regularly_after(step) || ends_stage(step);
}

uint64_t Job::checkpoint_bytes() const {
  const Stage& stage = stages.front();
  const std::vector<Rate> rates = stage.schedule.rates({});
  uint64_t bytes = 0;
  for (const auto& entry : state_dict(*model)) bytes += entry.second.nbytes();
  for (size_t group = 0; group < stage.groups.size(); ++group) {
    const size_t copies = stage.groups[group].rule->state_names(rates[group]).size();
    for (const size_t member : stage.groups[group].members) {
      bytes += copies * stage.trainable->parameters()[member].tensor.nbytes();
    }
  }
  return bytes;
}

}  // namespace dtrain::engine
