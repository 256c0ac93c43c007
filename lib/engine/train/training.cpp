#include "dtrain/engine/train/training.hpp"

#include "attempt.hpp"

namespace dtrain::engine {

Training::Training(const Job& job, Supervisor& supervisor, bool regroups)
    : job_(job),
      supervisor_(supervisor),
      regroups_(regroups),
      output_writer_(std::make_unique<OutputWriter>(job)) {
  if (!job.parallel.shards_parameters()) return;
  initial_ = state_dict(*job.model);  // Training changes only copies of the parameters.
  for (const auto& item : job.model->named_buffers()) initial_[item.key()] = item.value().detach().clone();
}

Training::~Training() = default;

bool Training::run(const Placement& placement) try {
  if (!device_) device_ = job_.train.device(placement);
  use_device(*device_);
  if (job_.train.on_gpu) require_same_bits(job_.train.deterministic);
  attempt_ = std::make_unique<Attempt>(job_, supervisor_, *output_writer_, placement, *device_);
  attempt_->join(kept_, regroups_, initial_);
  kept_.reset();
  return attempt_->run();
} catch (const GroupBroken&) {
  leave();
  throw;
} catch (const Interrupted&) {
  leave();
  throw;
}

TrainingResult Training::outcome() const { return attempt_ ? attempt_->outcome() : TrainingResult(); }

void Training::leave() {
  if (!attempt_) return;
  attempt_->disconnect();
  if (regroups_ && is_replicated(job_.parallel.shard) && attempt_->joined()) kept_ = attempt_->snapshot();
  attempt_.reset();
}

void Training::save_alone() {
  if (!kept_ || !output_writer_->is_open() || !job_.data.changed_file().empty()) return;
  const int64_t step = state_in(*kept_).step;
  output_writer_->save(*std::exchange(kept_, std::nullopt), step);
  output_writer_->wait();
  output_writer_->messages().stopped(step);
}

void Training::warm_up(int ranks) {
  // Which GPU it will get is not known yet, and a sharded model is too large for one worker.
  if (job_.train.on_gpu || job_.parallel.shards_parameters()) return;
  Group alone({}, {}, at::kCPU, supervisor_.watch());
  Replica replica(job_, job_.stages.front(), at::kCPU, alone);
  const NamedTensors untouched = replica.save();
  Loader loader(job_.data.train, job_.train.loading(job_.data, job_.samples(), {.size = ranks}, at::kCPU), 1);
  replica.backward(loader.batches(0), job_.train.global_batch, 0, 1);
  replica.load(untouched);
}

}  // namespace dtrain::engine
