#include "dtrain/engine/train/options.hpp"

#include "dtrain/common/text.hpp"
#include "dtrain/engine/core/evaluation.hpp"
#include "dtrain/engine/device/gpu_runtime.hpp"

namespace dtrain::engine {
namespace {

std::optional<double> read_limit(const Options& options, const std::string& key) {
  return options.has(key) ? std::optional(options.number(key, kRequired, kPositive)) : std::nullopt;
}

bool read_device(const Options& options) {
  const std::string device = options.choice("device", "auto", {"auto", "cpu", "cuda"});
  if (device == "cpu") return false;
  if (gpu_count() > 0) return true;
  const std::optional<std::string> problem = why_no_gpu();
  if (device == "cuda") {
    options.refuse("device", problem.value_or("there is no GPU that this worker sees"));
  } else if (problem) {
    options.note("device", "is the CPU, since this host's GPUs cannot be used: " + *problem);
  }
  return false;
}

}  // namespace

TrainOptions TrainOptions::read(const Options& options) {
  TrainOptions train{.global_batch = options.integer("global_batch_size", kRequired),
                     .on_gpu = read_device(options),
                     .precision = read_float_type(options, "precision"),
                     .scaler = LossScaler::read(options.section("scaler")),
                     .clip_norm = read_limit(options, "clip_grad_norm"),
                     .clip_value = read_limit(options, "clip_grad_value"),
                     .log_every = options.integer("log_every", 50),
                     .tensorboard = options.flag("tensorboard", true),
                     .channels_last = options.flag("channels_last", true),
                     .deterministic = options.flag("deterministic", true)};
  if (to_lower(options.peek("cuda_graph")) == "auto") {
    options.text("cuda_graph", "false");
  } else {
    train.cuda_graph = options.flag("cuda_graph", false);
  }
  if (options.has("micro_batch_size")) train.micro_batch = options.integer("micro_batch_size", kRequired);
  if (options.has("eval_every")) train.eval_every = options.integer("eval_every", kRequired, kSteps);
  if (train.precision != at::kHalf) train.scaler.reset();
  if (!train.scaler && options.has("scaler")) {
    options.refuse("scaler", "only precision: fp16 scales its loss");
  }
  if (train.clip_norm && train.clip_value) {
    options.refuse("clip_grad_value", "give this or clip_grad_norm, not both");
  }
  if (train.cuda_graph == true && !train.on_gpu) {
    options.refuse("cuda_graph", "it needs a GPU, and this job has none");
  }
  const Options stopping = options.section("early_stopping");
  const bool stops = options.has("early_stopping");
  train.early_stopping = {.metric = stopping.choice("metric", "loss", metric_names()),
                          .patience = stopping.integer("patience", stops ? kRequired : std::optional(1)),
                          .min_delta = stopping.number("min_delta", 0)};
  if (!stops) train.early_stopping.reset();
  return train;
}

Batching TrainOptions::batching(int64_t samples, int ranks) const {
  const int64_t even_share = divide_up(global_batch, ranks);
  return {.samples = samples,
          .global_batch = global_batch,
          .micro_batch = std::min(micro_batch.value_or(even_share), even_share),
          .ranks = ranks};
}

Loader::Settings TrainOptions::loading(const Data& data, int64_t samples, const Placement& placement,
                                       at::Device device) const {
  return {.batching = batching(samples, placement.size),
          .rank = placement.rank,
          .device = device,
          .threads = threads(data),
          .prefetch = data.prefetch};
}

at::Device TrainOptions::device(const Placement& placement) const {
  return device_for(placement.local_rank, on_gpu ? gpu_count() : 0);
}

CheckpointOptions CheckpointOptions::read(const Options& options) {
  CheckpointOptions checkpoint{.keep = options.integer("keep", 3),
                               .best = options.choice("best", "", metric_names())};
  if (options.has("every_steps")) checkpoint.every_steps = options.integer("every_steps", kRequired);
  return checkpoint;
}

}  // namespace dtrain::engine
