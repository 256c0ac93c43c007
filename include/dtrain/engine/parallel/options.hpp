#pragma once

#include "dtrain/engine/parallel/sharding.hpp"

namespace dtrain::engine {

/// "fp32", which is the default, "bf16" or "fp16".
at::ScalarType read_float_type(const Options& options, const std::string& key);

struct DdpOptions {
  static DdpOptions read(const Options& options);

  int64_t bucket_bytes = int64_t{25} << 20;
  bool find_unused_parameters = true;  ///< Otherwise a parameter without a gradient is an error.
  at::ScalarType exchange_type = at::kFloat;
};

/// The `parallel` section.
struct ParallelOptions {
  static ParallelOptions read(const Options& options, bool on_gpu);

  bool shards_parameters() const { return shard == ShardingStrategy::kParameters; }

  ShardingStrategy shard = ShardingStrategy::kNone;
  std::vector<std::string> blocks;  ///< Patterns: see find_blocks.
  bool sync_batch_norm = false;
  DdpOptions ddp;
  ProcessGroupOptions process_group;
};

}  // namespace dtrain::engine
