#include "progress_tracker.hpp"

#include "dtrain/common/clock.hpp"
#include "dtrain/launcher/rendezvous/rules.hpp"

namespace dtrain::agent {
namespace {

bool has_numbers(const channel::Progress& progress) { return progress.loss || !progress.values.empty(); }

}  // namespace

ProgressTracker::ProgressTracker(boost::asio::io_context& io, WorkerGroup& worker_group,
                                 runs::RunRecorder& recorder, std::function<void(rendezvous::Timings)> send)
    : worker_group_(worker_group), recorder_(recorder), send_(std::move(send)), timer_(io) {}

void ProgressTracker::begin(const rendezvous::Start& start) {
  end();
  job_started_ = monotonic_seconds() - start.seconds;
  interval_ = rendezvous::timing_interval(start.world_size);
  timings_ = {.attempt = start.attempt, .machine = os::boot_id()};
}

void ProgressTracker::end() {
  timer_.cancel();
  progress_.reset();
  if (!stragglers_.empty()) update({timings_.attempt});
}

double ProgressTracker::seconds() const { return monotonic_seconds() - job_started_; }

void ProgressTracker::add(Worker& worker, const channel::Figures& figures) {
  if (figures.steps == 1) worker.send(channel::Measure{interval_});
  report::RankTiming timing = worker.measure(figures);
  if (const auto gpu = worker_group_.gpus() ? worker_group_.gpus()->state().figures_of(worker.local_rank())
                                            : std::nullopt) {
    timing.gpu_use = gpu->use_percent.transform([](unsigned percent) { return percent / 100.0; });
    timing.throttled_by = gpu->throttled_by;
  }
  if (timing.weight > 0) timings_.ranks.push_back(std::move(timing));
  if (!timer_.pending()) timer_.set(interval_ / 2, [this] { flush(); });
}

void ProgressTracker::flush() {
  if (!timings_.ranks.empty()) send_(timings_);
  timings_.ranks.clear();
  const report::JobFigures job = report::figures_of({worker_group_.evidence(/*in_full=*/false)});
  if (job.steps_per_second && job.most_memory_bytes > 0) {
    recorder_.record_speed(seconds(), *job.steps_per_second, job.most_memory_bytes);
  }
}

/// Ranks' numbers differ, so those of one are followed: the lowest that has any.
void ProgressTracker::add(const Worker& worker, const channel::Progress& progress) {
  const bool follows_another =
      progress_ && has_numbers(*progress_) && (worker.rank() > progress_rank_ || !has_numbers(progress));
  if (follows_another) return;
  progress_ = progress;
  progress_rank_ = worker.rank();
  if (has_numbers(progress)) recorder_.record(seconds(), progress);
}

std::vector<report::Straggler> ProgressTracker::update(const rendezvous::Stragglers& news) {
  if (news.attempt != timings_.attempt) return {};
  stragglers_ = news.ranks;
  recorder_.record(seconds(), stragglers_);
  std::vector<report::Straggler> fresh = stragglers_;
  std::erase_if(fresh, [&](const auto& each) { return !named_.emplace(each.host, each.rank).second; });
  return fresh;
}

}  // namespace dtrain::agent
