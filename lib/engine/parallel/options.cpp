#include "dtrain/engine/parallel/options.hpp"

namespace dtrain::engine {

at::ScalarType read_float_type(const Options& options, const std::string& key) {
  const std::string name = options.choice(key, "fp32", {"fp32", "bf16", "fp16"});
  if (name == "fp32") return at::kFloat;
  return name == "bf16" ? at::kBFloat16 : at::kHalf;
}

DdpOptions DdpOptions::read(const Options& options) {
  return {.bucket_bytes =
              static_cast<int64_t>(options.number("bucket_cap_mb", 25, {kPositive.low, 1e6}) * (1 << 20)),
          .find_unused_parameters = options.flag("find_unused_parameters", true),
          .exchange_type = read_float_type(options, "exchange_dtype")};
}

ParallelOptions ParallelOptions::read(const Options& options, bool on_gpu) {
  static const std::map<std::string, ShardingStrategy> kModes = {
      {"none", ShardingStrategy::kNone},
      {"optimizer", ShardingStrategy::kOptimizer},
      {"gradients", ShardingStrategy::kGradients},
      {"parameters", ShardingStrategy::kParameters}};
  return {
      .shard = kModes.at(options.choice("shard", "none", {"none", "optimizer", "gradients", "parameters"})),
      .blocks = options.texts("blocks"),
      .sync_batch_norm = options.flag("sync_batch_norm", false),
      .ddp = DdpOptions::read(options.section("ddp")),
      .process_group = ProcessGroupOptions::read(options.section("process_group"), on_gpu)};
}

}  // namespace dtrain::engine
