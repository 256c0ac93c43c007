#include "trainer.hpp"

#include <cmath>

#include <fmt/ranges.h>

#include "dtrain/common/clock.hpp"
#include "dtrain/common/phrases.hpp"
#include "evaluation.hpp"
#include "handover.hpp"

namespace dtrain::engine {
namespace {

// More than rank 0 can be behind the others when it dies, so that its successor can complete the log.
constexpr size_t kRowsKept = 4;
constexpr double kSmallestScale = 1e-6;

void require_finite(const Summary& summary, int64_t step) {
  if (std::isfinite(summary.loss())) return;
  std::vector<size_t> ranks;
  for (size_t rank = 0; rank < summary.losses().size(); ++rank) {
    if (!std::isfinite(summary.losses()[rank])) ranks.push_back(rank);
  }
  throw NotFinite("the loss is not finite ({}) at step {} on rank{} {}. Check the data, or lower the rate",
                  std::abs(summary.loss()), step, ranks.size() == 1 ? "" : "s", fmt::join(ranks, ", "));
}

}  // namespace

void Trainer::train() {
  Loader loader(job_.data.train, loading(placement_), state_.step, job_.steps());
  while (!finished() && !stopping_) {
    link_.watch().check();
    const bool epoch_over = state_.step == (state_.epochs + 1) * job_.steps_per_epoch();
    if (epoch_over) {
      stopping_ = !end_epoch();
    } else {
      step(loader.next());
    }
    if (std::exchange(save_requested_, false) || checkpoint_due()) save();
  }
  save();
  if (recorder_) recorder_->checkpoints.wait();
  if (!finished()) say_stopped(state_.step);
}

void Trainer::step(const std::vector<Batch>& rounds) {
  const int64_t samples = job_.batching(1).batch(state_.step % job_.steps_per_epoch()).count;
  const double scale = state_.scaler ? state_.scaler->scale : 1;
  const std::vector<Rate> rates = replica_->stage().schedule.rates(state_.schedule);

  replica_->backward(rounds, samples, state_.step, scale);
  Summary summary = replica_->exchange({.stop = Link::stop_signal() != 0,
                                        .still_saving = recorder_ && recorder_->checkpoints.busy(),
                                        .save = Link::take_save_request()});
  // The host runs a step ahead of a GPU, unless it has to know that this exchange was whole before the
  // update.
  const bool runs_ahead = device_->is_cuda() && !regroups_;
  if (!runs_ahead) summary.await(*group_);
  const bool updated = replica_->update(summary, rates, scale);

  ++state_.step;
  if (updated) ++state_.schedule.updates;
  Row row = row_now();
  row.lr = rates.back().lr;
  row.skipped = !updated;
  if (state_.scaler) {
    row.scale = scale;
    state_.scaler = job_.train.scaler->after_step(*state_.scaler, !updated);
  }
  unsettled_.push_back({std::move(summary), row, samples});
  settle(runs_ahead ? 1 : 0);
}

/// Looks at the outcome of all but the latest `leaving` steps.
void Trainer::settle(size_t leaving) {
  for (; unsettled_.size() > leaving; unsettled_.pop_front()) {
    auto& [summary, row, samples] = unsettled_.front();
    summary.await(*group_);
    if (!row.scale || *row.scale < kSmallestScale) require_finite(summary, row.step);
    if (row.skipped && *row.scale < kSmallestScale) {
      throw NotFinite("gradients overflow at step {} however far the loss is scaled down; try bf16",
                      row.step);
    }
    row.loss = summary.loss();
    stopping_ = stopping_ || summary.flags().stop;
    still_saving_ = summary.flags().still_saving;
    save_requested_ = save_requested_ || summary.flags().save;
    const bool logged = row.step % job_.train.log_every == 0 || row.step == job_.steps();
    if (logged) log(row);
    if (recorder_) recorder_->console.show_step(row, samples, logged);
    link_.report_progress({row.step, job_.steps(), recorder_ ? std::optional(row.loss) : std::nullopt});
  }
}

/// Returns false, having changed nothing, if a signal broke off the evaluation.
bool Trainer::end_epoch() {
  settle(0);
  if (job_.data.eval) {
    const auto evaluation = evaluate(job_, replica_->stage().objective, loading(placement_), *group_, [&] {
      link_.watch().check();
      return Link::stop_signal() != 0;
    });
    if (!evaluation) return false;
    judge(*evaluation);
  }
  ++state_.epochs;
  ++state_.schedule.epochs;
  const Stage& next = job_.stage_of(state_.epochs);
  if (&next != &replica_->stage()) {
    state_.schedule = {};
    replica_.emplace(job_, next, *device_, *group_);
  }
  return true;
}

void Trainer::judge(const Evaluation& evaluation) {
  const bool last_stage = &replica_->stage() == &job_.stages.back();
  if (last_stage && !job_.checkpoint.best.empty()) {
    Record kept = state_.kept;
    if (kept.observe(evaluation, job_.checkpoint.best, 0)) {
      if (recorder_) recorder_->write_weights("best.safetensors", *job_.model);
      gather_numbers(0, *group_);  // No rank may count on the file before it is there.
    }
    state_.kept = kept;
  }
  if (const auto& stopping = job_.train.early_stopping; stopping && last_stage) {
    state_.stopping.observe(evaluation, stopping->metric, stopping->min_delta);
  }
  const Scheduler& scheduler = replica_->stage().schedule.scheduler();
  scheduler.observe(evaluation.metric(scheduler.metric()), state_.schedule);
  state_.evaluated = row_now();
  state_.evaluated->eval = evaluation;
  log(*state_.evaluated);
  if (recorder_) recorder_->console.show_evaluation(*state_.evaluated);
}

void Trainer::finish() {
  if (recorder_) recorder_->write_weights("model.safetensors", *job_.model);
  confirm_identical({state_dict(*job_.model)}, *group_);
  if (state_.epochs < job_.epochs()) {
    const EarlyStopping& stopping = *job_.train.early_stopping;
    say(fmt::format("Stopped early: the {} has not improved for {}", stopping.metric,
                    counted(stopping.patience, "epoch")));
  }
  say(fmt::format("Finished {}{}", counted(state_.step, "step"),
                  state_.evaluated ? ": " + state_.evaluated->eval->describe() : ""));
  say(fmt::format("The weights{} are in {}", placement_.size > 1 ? ", identical on all ranks," : "",
                  (job_.output / "model.safetensors").native()));
}

bool Trainer::finished() const {
  const auto& stopping = job_.train.early_stopping;
  return state_.epochs >= job_.epochs() || (stopping && state_.stopping.epochs_since >= stopping->patience);
}

bool Trainer::checkpoint_due() const {
  const bool between_epochs = state_.step == state_.epochs * job_.steps_per_epoch();
  const auto& every = job_.checkpoint.every_steps;
  if (every) return state_.step % *every == 0 && !between_epochs;
  return between_epochs && !still_saving_;  // Short epochs are not held up for the disk.
}

void Trainer::save() {
  settle(0);
  if (std::exchange(saved_progress_, state_.progress()) == state_.progress()) return;
  if (recorder_) {
    recorder_->checkpoints.wait();  // First, so that there is only one copy in memory.
    recorder_->checkpoints.save(snapshot(), state_.step);
  } else if (job_.parallel.shard != Sharding::kNone) {
    snapshot();
  }
}

void Trainer::log(const Row& row) {
  std::vector<Row>& rows = state_.latest_rows;
  if (rows.size() == kRowsKept) rows.erase(rows.begin());
  rows.push_back(row);
  if (recorder_) recorder_->metrics->add(row);
}

Row Trainer::row_now() const {
  return {.step = state_.step,
          .epoch = state_.epochs,
          .time = std::round((wall_seconds() - state_.started_at) * 1e6) / 1e6};
}

void Trainer::say(const std::string& line) {
  if (recorder_) recorder_->console.say(line);
}

void Trainer::say_stopped(int64_t step) {
  say(fmt::format("Stopped and saved after step {}. Run the same command to resume", step));
}

Loader::Settings Trainer::loading(const Placement& placement) const {
  return {.batching = job_.batching(placement.size),
          .rank = placement.rank,
          .device = device_.value_or(at::kCPU),
          .threads = job_.data.threads.value_or(job_.train.on_gpu ? 4 : 1),
          .prefetch = job_.data.prefetch};
}

}  // namespace dtrain::engine
