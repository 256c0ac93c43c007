#include "dtrain/engine/data/loader.hpp"

namespace dtrain::engine {

Loader::Loader(const Split& split, const Settings& settings, int64_t end)
    : split_(split), settings_(settings), end_(end) {
  for (int i = 0; i < settings.threads; ++i) {
    threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  }
}

std::vector<Batch> Loader::batches(int64_t step) {
  if (step != planned_ - std::ssize(steps_)) {
    steps_.clear();
    planned_ = step;
  }
  const int64_t ahead = divide_up(settings_.threads * settings_.prefetch, settings_.batching.rounds(0));
  while (steps_.empty() || (planned_ < end_ && std::ssize(steps_) <= ahead)) plan_step();
  std::vector<std::future<Upload>> rounds = std::move(steps_.front());
  steps_.pop_front();
  std::vector<Batch> batches;
  batches.reserve(rounds.size());
  for (auto& round : rounds) batches.push_back(round.get().take());
  return batches;
}

void Loader::plan_step() {
  const Batching& batching = settings_.batching;
  const int64_t epoch = planned_ / batching.steps();
  const int64_t step = planned_++ % batching.steps();
  if (std::exchange(epoch_, epoch) != epoch) order_ = split_.order(epoch);
  auto& rounds = steps_.emplace_back();
  for (int64_t round = 0; round < batching.rounds(step); ++round) {
    const Share share = batching.share(step, round, settings_.rank);
    std::vector<int64_t> samples(std::max<int64_t>(share.count, 1));
    int64_t position = share.count > 0 ? share.begin : share.begin - 1;
    for (int64_t& index : samples) index = order_(position++);
    auto load = [this, epoch, share, samples = std::move(samples)] {
      Batch batch = split_.load(samples, epoch);
      batch.samples = share.count;
      return Upload(batch, settings_.device);
    };
    if (threads_.empty()) {
      rounds.push_back(std::async(std::launch::deferred, std::move(load)));
    } else {
      const std::scoped_lock lock(mutex_);
      rounds.push_back(tasks_.emplace_back(std::move(load)).get_future());
    }
  }
  queued_.notify_all();
}

void Loader::work(const std::stop_token& stop) {
  use_device(settings_.device);
  std::unique_lock lock(mutex_);
  while (queued_.wait(lock, stop, [&] { return !tasks_.empty(); }) && !stop.stop_requested()) {
    std::packaged_task<Upload()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    lock.lock();
  }
}

}  // namespace dtrain::engine
