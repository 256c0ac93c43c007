#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <thread>

#include "dtrain/engine/data/batch_source.hpp"
#include "dtrain/engine/data/batching.hpp"
#include "dtrain/engine/data/data.hpp"
#include "dtrain/engine/device/device.hpp"

namespace dtrain::engine {

/// A split's batches, loaded ahead by threads in the hope that the steps are asked for in order.
class Loader : public BatchSource {
 public:
  struct Settings {
    Batching batching;
    int rank = 0;
    at::Device device = at::kCPU;
    int threads = 0;   ///< With none, batches() does the loading.
    int prefetch = 0;  ///< Micro-batches for each thread.
  };

  /// It loads no further ahead than the step before `end`.
  Loader(const Split& split, const Settings& settings, int64_t end);

  std::vector<Batch> batches(int64_t step) override;

 private:
  void plan_step();
  void work(const std::stop_token& stop);

  const Split& split_;
  Settings settings_;
  int64_t planned_ = 0;  ///< The next step to plan.
  int64_t end_;
  int64_t epoch_ = -1;
  Order order_;  ///< That epoch's.
  std::deque<std::vector<std::future<Upload>>> steps_;

  std::mutex mutex_;
  std::condition_variable_any queued_;
  std::deque<std::packaged_task<Upload()>> tasks_;
  std::vector<std::jthread> threads_;
};

}  // namespace dtrain::engine
