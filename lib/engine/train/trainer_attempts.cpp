// How a trainer enters an attempt, with which state, and how it leaves. Its loop is in trainer.cpp.

#include <fmt/format.h>

#include "dtrain/common/clock.hpp"
#include "dtrain/common/phrases.hpp"
#include "handover.hpp"
#include "trainer.hpp"

namespace dtrain::engine {
namespace {

constexpr const char* kStateKey = "state";

State state_in(const TensorFile& file) { return State::decode(file.metadata.at(kStateKey)); }

}  // namespace

bool Trainer::run(const Placement& placement) try {
  join(placement);
  train();
  if (finished()) finish();
  group_->close();
  return finished();
} catch (const GroupBroken&) {
  leave();
  throw;
} catch (const Interrupted&) {
  leave();
  throw;
}

void Trainer::join(const Placement& placement) {
  placement_ = placement;
  if (!device_) device_ = device_for(placement.local_rank, job_.train.on_gpu ? gpu_count() : 0);
  use_device(*device_);
  group_.emplace(placement, job_.parallel.process_group, *device_, link_.watch());
  recorder_.reset();
  if (placement.rank == 0) recorder_.emplace(job_, placement);

  const TensorFile agreed = agree_on_state();
  state_ = state_in(agreed);
  if (state_.step > job_.steps()) {
    throw UsageError("{} has been trained for {} steps, and this job has only {}; choose another output",
                     job_.output.native(), state_.step, job_.steps());
  }
  if (!job_.train.scaler) state_.scaler.reset();
  if (job_.train.scaler && !state_.scaler) state_.scaler = {.scale = job_.train.scaler->init_scale};
  replica_.emplace(job_, job_.stage_of(state_.epochs), *device_, *group_);
  replica_->load(agreed.tensors);
  kept_.reset();
  joined_ = true;
  stopping_ = still_saving_ = save_requested_ = false;
  link_.begin_training();
  if (!recorder_) return;

  recorder_->metrics.emplace(recorder_->folder, state_.latest_rows, job_.train.tensorboard && !finished());
  if (finished()) return;
  say(fmt::format("Training {} for {} on {} ({}{}{}), each with {}", job_.name, counted(job_.steps(), "step"),
                  counted(placement.size, "worker"), device_->is_cpu() ? "CPU" : "CUDA",
                  placement.size > 1 ? ", " : "", group_->transport_name(), replica_->describe()));
  for (const std::string& note : job_.file->notes()) say("Note: " + note);
}

/// The state that has come furthest in any worker's memory, or else the one that rank 0 finds on disk.
TensorFile Trainer::agree_on_state() {
  const auto progress = gather_numbers(kept_ ? state_in(*kept_).progress() : -1, *group_);
  const auto furthest = std::ranges::max_element(progress);
  const auto source = static_cast<int>(furthest - progress.begin());
  if (*furthest < 0) {
    TensorFile found = hand_over(recorder_ ? starting_state() : TensorFile(), 0, *device_, *group_);
    saved_progress_ = state_in(found).progress();
    return found;
  }
  saved_progress_ = -1;
  const bool all_have_it = std::ranges::count(progress, *furthest) == group_->size();
  TensorFile held = all_have_it ? *kept_ : hand_over(kept_.value_or(TensorFile()), source, *device_, *group_);
  say(fmt::format("Going on after step {}, from the memory of rank {}", state_in(held).step, source));
  return held;
}

TensorFile Trainer::starting_state() {
  auto found =
      recorder_->checkpoints.load_newest([&](const std::string& warning) { say("Warning: " + warning); });
  if (placement_.attempt > 0) {
    say(fmt::format("No worker holds the whole state in memory{}, so the job goes back to its {}",
                    job_.parallel.shard == Sharding::kNone ? "" : ", since it is sharded",
                    found ? "checkpoint" : "start"));
  }
  if (found) {
    say(fmt::format("Resuming from the checkpoint of step {} in {}", state_in(*found).step,
                    job_.output.native()));
    return *std::move(found);
  }
  TensorFile start{.metadata = {{kStateKey, State{.started_at = wall_seconds()}.encode()}}};
  for (const auto& [name, tensor] : state_dict(*job_.model)) {
    start.tensors[kModelPrefix + name] = tensor.clone();
  }
  return start;
}

void Trainer::leave() {
  if (group_) group_->disconnect();
  if (std::exchange(joined_, false) && regroups_) kept_ = snapshot();
  unsettled_.clear();
  replica_.reset();
  group_.reset();
}

void Trainer::warm_up(const Placement& placement) {
  if (job_.train.on_gpu) return;  // Which GPU it will get is not known yet.
  Group alone({}, {}, at::kCPU, link_.watch());
  Replica replica(job_, job_.stages.front(), at::kCPU, alone);
  const NamedTensors untouched = replica.save();
  replica.backward(Loader(job_.data.train, loading({.size = placement.size}), 0, 1).next(),
                   job_.train.global_batch, 0, 1);
  replica.load(untouched);
}

TensorFile Trainer::snapshot() { return {replica_->save(), {{kStateKey, state_.encode()}}}; }

void Trainer::save_alone() {
  if (!recorder_ || !kept_) return;
  const int64_t step = state_in(*kept_).step;
  recorder_->checkpoints.save(*std::exchange(kept_, std::nullopt), step);
  recorder_->checkpoints.wait();
  say_stopped(step);
}

}  // namespace dtrain::engine
