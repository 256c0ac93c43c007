#include "dtrain/engine/train/job.hpp"

#include <algorithm>

#include "dtrain/engine/checkpoint/checkpoints.hpp"
#include "dtrain/engine/config/patterns.hpp"
#include "job_checks.hpp"
#include "stages.hpp"

namespace dtrain::engine {
namespace {

const std::vector<std::string> kMetrics = {"loss", "accuracy"};

/// These change how the work is done or recorded, and not what is trained.
const std::vector<std::string> kIncidental = {
    "checkpoint",      "data.prefetch",          "data.threads",
    "parallel.shard",  "parallel.process_group", "parallel.ddp.bucket_cap_mb",
    "train.log_every", "train.tensorboard",      "parallel.ddp.find_unused_parameters",
    "train.device",    "train.micro_batch_size", "train.channels_last",
    "train.cuda_graph"};

/// These define the training, so they name the default output, but a resumed run may still change them.
const std::vector<std::string> kAdjustable = {"train.epochs", "train.early_stopping", "train.precision",
                                              "train.scaler", "parallel.ddp.exchange_dtype"};

Settings without(Settings settings, const std::vector<std::string>& keys) {
  std::erase_if(settings, [&](const auto& entry) { return any_covers(keys, entry.first); });
  return settings;
}

std::optional<double> read_limit(const Options& options, const std::string& key) {
  return options.has(key) ? std::optional(options.number(key, kRequired, kPositive)) : std::nullopt;
}

bool read_device(const Options& options) {
  const std::string device = options.choice("device", "auto", {"auto", "cpu", "cuda"});
  const bool on_gpu = device != "cpu" && gpu_count() > 0;
  if (device == "cuda" && !on_gpu) {
    options.refuse("device", "there is no GPU, or the engine was built without CUDA");
  }
  if (device == "auto" && wastes_gpus()) {
    options.note("device",
                 "is the CPU, since this engine was built without CUDA. scripts/cuda builds one for GPUs");
  }
  return on_gpu;
}

TrainOptions read_train(const Options& options) {
  TrainOptions train{.global_batch = options.integer("global_batch_size", kRequired),
                     .on_gpu = read_device(options),
                     .precision = read_float_type(options, "precision"),
                     .scaler = LossScaler::read(options.section("scaler")),
                     .clip_norm = read_limit(options, "clip_grad_norm"),
                     .clip_value = read_limit(options, "clip_grad_value"),
                     .log_every = options.integer("log_every", 50),
                     .tensorboard = options.flag("tensorboard", true),
                     .channels_last = options.flag("channels_last", true),
                     .cuda_graph = options.flag("cuda_graph", false)};
  if (options.has("micro_batch_size")) train.micro_batch = options.integer("micro_batch_size", kRequired);
  if (train.precision != at::kHalf) train.scaler.reset();
  if (!train.scaler && options.has("scaler")) {
    options.refuse("scaler", "only precision: fp16 scales its loss");
  }
  if (train.clip_norm && train.clip_value) {
    options.refuse("clip_grad_value", "give this or clip_grad_norm, not both");
  }
  if (train.cuda_graph && !train.on_gpu) {
    options.refuse("cuda_graph", "it needs a GPU, and this job has none");
  }
  const Options stopping = options.section("early_stopping");
  const bool stops = options.has("early_stopping");
  train.early_stopping = {.metric = stopping.choice("metric", "loss", kMetrics),
                          .patience = stopping.integer("patience", stops ? kRequired : std::optional(1)),
                          .min_delta = stopping.number("min_delta", 0)};
  if (!stops) train.early_stopping.reset();
  return train;
}

CheckpointOptions read_checkpoint(const Options& options) {
  CheckpointOptions checkpoint{.keep = options.integer("keep", 3),
                               .best = options.choice("best", "", kMetrics)};
  if (options.has("every_steps")) checkpoint.every_steps = options.integer("every_steps", kRequired);
  return checkpoint;
}

void load_weights(const Options& options, const std::shared_ptr<Model>& model) {
  const auto path = options.path("weights");
  const auto skipped = read_patterns(options, "skip_weights", model.get());
  if (path.empty()) return;
  try {
    const Bytes bytes = map_file(path);
    options.identify("weights", checksum(bytes.view));
    const TensorFile file = TensorFile::parse(bytes);
    const bool is_checkpoint = file.metadata.contains(kCheckpointFormatKey);
    if (model) load_state_dict(*model, file.tensors, is_checkpoint ? kModelPrefix : "", skipped);
  } catch (const UsageError& error) {
    options.refuse("weights", error.what());
  } catch (const Error& error) {
    options.refuse("weights", fmt::format("cannot load {}: {}", path.native(), error.what()));
  }
}

/// Null if it has a mistake, since names and shapes would then mislead.
std::shared_ptr<Model> read_model(const Options& options, int64_t seed, bool needs_weights) {
  seed_device(at::kCPU, seed);
  const size_t mistakes = options.mistakes();
  std::shared_ptr<Model> model = models().make(options);
  if (options.mistakes() > mistakes) model.reset();
  if (needs_weights || options.has("weights")) load_weights(options, model);
  return model;
}

void name_output(Job& job, const Options& root) {
  const Settings defining = without(job.file->settings(), kIncidental);
  job.identity = without(defining, kAdjustable);
  if (root.has("stages")) job.identity.erase(fmt::format("stages.{}.epochs", job.stages.size() - 1));
  job.output = root.has("output") ? root.path("output") : default_output(job.name, defining, job.identity);
}

}  // namespace

Job Job::load(const std::filesystem::path& path, const std::vector<std::string>& overrides) {
  Job job{.file = std::make_shared<JobFile>(path, overrides), .name = path.stem()};
  const Options root = job.file->root();
  job.seed = root.integer("seed", 0, {});
  job.train = read_train(root.section("train"));
  if (!job.train.on_gpu) use_device(at::kCPU);
  job.parallel = ParallelOptions::read(root.section("parallel"), job.train.on_gpu);
  job.checkpoint = read_checkpoint(root.section("checkpoint"));
  job.data = Data::read(root.section("data"), job.seed, job.train.channels_last);
  if (root.has("teacher")) {
    job.teacher = read_model(root.section("teacher"), job.seed, /*needs_weights=*/true);
  }
  job.model = read_model(root.section("model"), job.seed, /*needs_weights=*/false);
  if (job.teacher) job.teacher->eval();
  read_stages(job, root);
  check_combinations(job, root);
  name_output(job, root);
  job.file->check();
  try_out(job, root);
  job.file->check();
  return job;
}

const Stage& Job::stage_of(int64_t epoch) const {
  return *std::prev(std::ranges::upper_bound(stages, epoch, {}, &Stage::first_epoch));
}

Batching Job::batching(int ranks) const {
  const int64_t samples = data.train.size();
  const int64_t even_share = divide_up(train.global_batch, ranks);
  return {.samples = data.drop_last ? samples - samples % train.global_batch : samples,
          .global_batch = train.global_batch,
          .micro_batch = std::min(train.micro_batch.value_or(even_share), even_share),
          .ranks = ranks};
}

}  // namespace dtrain::engine
