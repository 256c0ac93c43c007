#pragma once

#include "dtrain/engine/models/model.hpp"

namespace dtrain::engine {

/// How BatchNorm layers pool their statistics with other ranks'.
struct StatisticsPool {
  std::function<void(const Tensor&)> sum_over_ranks;
  bool standing_in = false;  ///< This rank's share is empty, so the batch that it runs must not count.
};

struct PooledNormalisation {
  Tensor output, mean, unbiased_variance;
};

/// BatchNorm over the inputs of all ranks. `weight` and `bias` may be undefined.
PooledNormalisation normalise_across_ranks(const Tensor& input, const Tensor& weight, const Tensor& bias,
                                           double eps, const std::shared_ptr<StatisticsPool>& pool);

class BatchNorm : public Layer {
 public:
  struct Settings {
    int64_t features;
    double eps = 1e-5;
    std::optional<double> momentum =
        0.1;  ///< With none, the statistics are a plain average over all batches.
    bool affine = true;
    bool track_running_stats = true;
  };

  explicit BatchNorm(const Settings& settings);

  bool has_statistics() const override { return true; }
  void share_statistics(const std::shared_ptr<StatisticsPool>& pool) override { pool_ = pool; }

  /// The same as run(input).relu(), in one pass where it can be.
  Tensor run_rectified(const Tensor& input) { return tapped() ? run(input).relu_() : normalise(input, true); }

 private:
  Tensor compute(const Tensor& input) override { return normalise(input, false); }
  Tensor normalise(const Tensor& input, bool rectify);
  void track(const Tensor& mean, const Tensor& unbiased_variance);

  Settings settings_;
  Tensor weight_, bias_, running_mean_, running_var_, batches_;
  std::shared_ptr<StatisticsPool> pool_;
};

}  // namespace dtrain::engine
