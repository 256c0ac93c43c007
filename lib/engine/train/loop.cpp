#include "loop.hpp"

#include <cmath>
#include <random>

#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>

#include "dtrain/common/clock.hpp"
#include "dtrain/engine/checkpoint/shards.hpp"
#include "dtrain/engine/core/spill.hpp"
#include "dtrain/engine/train/agreement.hpp"
#include "selection.hpp"

namespace dtrain::engine {
namespace {

// More than rank 0 can be behind the others when it dies, so that its successor can complete the log.
constexpr size_t kRowsKept = 4;
constexpr double kSmallestScale = 1e-6;

/// With fp16 an overflow is answered by a smaller scale, until no scale is left to try.
void require_finite(const Summary& summary, const Row& row) {
  if (row.scale && *row.scale >= kSmallestScale) return;
  if (!std::isfinite(summary.loss())) {
    std::vector<size_t> ranks;
    for (size_t rank = 0; rank < summary.losses().size(); ++rank) {
      if (!std::isfinite(summary.losses()[rank])) ranks.push_back(rank);
    }
    throw NotFinite("the loss is not finite ({}) at step {} on rank{} {}. Check the data, or lower the rate",
                    std::abs(summary.loss()), row.step, ranks.size() == 1 ? "" : "s", fmt::join(ranks, ", "));
  }
  if (row.skipped) {
    throw NotFinite("gradients overflow at step {} however far the loss is scaled down; try bf16", row.step);
  }
}

}  // namespace

Loop::Loop(const Job& job, Supervisor& supervisor, OutputWriter& output_writer, Group& group,
           const Settings& settings, State state, const NamedTensors& tensors)
    : job_(job),
      supervisor_(supervisor),
      output_writer_(output_writer),
      group_(group),
      settings_(settings),
      state_(std::move(state)),
      checkpoints_(job.checkpoint.every_steps,
                   settings.starts_saved ? std::optional(state_.progress()) : std::nullopt,
                   monotonic_seconds()) {
  replica_.emplace(job, job.stage_after(state_.concluded), settings.loading.device, group);
  replica_->load(tensors);
}

void Loop::run(BatchSource& source) {
  while (!is_finished(state_, job_) && !stopping_) {
    supervisor_.watch().check();
    if (state_.concluded < state_.step && job_.pauses_after(state_.step)) {
      supervisor_.enter("evaluation");
      if (!pause()) break;
    } else {
      supervisor_.enter("loading data");
      step(source.batches(state_.step));
    }
    supervisor_.enter("saving state");
    if (commit_due_) commit();
    if (checkpoints_.due(state_)) save();
  }
  save();
}

void Loop::step(const std::vector<Batch>& rounds) {
  const Stage& stage = replica_->stage();
  const int64_t samples = job_.batching(1).batch(state_.step % job_.steps_per_epoch()).count;
  const double scale = state_.scaler ? state_.scaler->scale : 1;
  state_.schedule.epochs = (state_.step - stage.first_step) / job_.steps_per_epoch();
  const std::vector<Rate> rates = stage.schedule.rates(state_.schedule);

  supervisor_.enter("the forward and backward passes");
  replica_->backward(rounds, samples, state_.step, scale);
  if (const auto operation = replica_->take_unrepeatable()) {
    output_writer_.messages().not_repeatable(*operation);
  }
  supervisor_.enter("the exchange of gradients");
  Summary summary = replica_->exchange(
      {.stop = supervisor_.stop_requested(),
       .still_saving = output_writer_.busy(),
       .save = supervisor_.take_save_request() || checkpoints_.overdue(monotonic_seconds()),
       .not_due = settings_.state_client == nullptr || !settings_.state_client->is_due(state_.step + 1)});
  if (!settings_.runs_ahead) replica_->await(summary);
  supervisor_.enter("the update");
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
  settle(settings_.runs_ahead ? 1 : 0);
}

/// Looks at the outcome of all but the latest `leaving` steps.
void Loop::settle(size_t leaving) {
  for (; unsettled_.size() > leaving; unsettled_.pop_front()) {
    auto& [summary, row, samples] = unsettled_.front();
    if (settings_.runs_ahead) replica_->await_after_update(summary);
    require_finite(summary, row);
    row.loss = summary.loss();
    stopping_ = stopping_ || summary.flags().stop;
    commit_due_ = commit_due_ || !summary.flags().not_due;
    checkpoints_.observe(summary.flags());
    const bool logged = row.step % job_.train.log_every == 0 || row.step == job_.steps();
    if (logged) log(row);
    output_writer_.messages().stepped(row, samples, logged);
    supervisor_.report_progress(
        {row.step, job_.steps(), group_.rank() == 0 ? std::optional(row.loss) : std::nullopt});
  }
}

/// Returns false, having changed nothing, if a stop broke off the evaluation.
bool Loop::pause() {
  settle(0);
  if (job_.evaluates_regularly_after(state_.step) || (job_.data.eval && job_.ends_stage(state_.step))) {
    const auto evaluation = evaluate();
    if (!evaluation) return false;
    if (is_best(*evaluation, state_, job_)) {
      write_weights("best.safetensors", /*for_all=*/false);
      gather_numbers(0, group_);  // No rank may count on the file before it is there.
    }
    observe(*evaluation, state_, job_);
    state_.evaluated = row_now();
    state_.evaluated->eval = evaluation;
    log(*state_.evaluated);
    output_writer_.messages().evaluated(*state_.evaluated);
  }
  state_.concluded = state_.step;
  if (const Stage& next = job_.stage_after(state_.step); &next != &replica_->stage()) {
    replica_->weights();  // The next replica starts from the model.
    state_.schedule = {};
    replica_.emplace(job_, next, settings_.loading.device, group_);
  }
  return true;
}

std::optional<Evaluation> Loop::evaluate() {
  // It may come before any trial pass, and changes no weight.
  const auto restore =
      c10::make_scope_exit([before = require_same_bits(false)] { require_same_bits(before); });
  return replica_->evaluate(*job_.data.eval, settings_.loading, [&] {
    supervisor_.watch().check();
    return supervisor_.stop_requested();
  });
}

/// That the data is still the job's, and that all ranks have the same weights. Nothing is written without
/// this.
void Loop::confirm_state() {
  confirm_same_data(job_.data.changed_file(), group_);
  if (group_.size() == 1 || job_.parallel.shards_parameters()) return;
  confirm_same_weights(checksum_of(replica_->weights()), state_.step, group_);
}

void Loop::write_weights(const std::string& name, bool for_all) {
  confirm_state();
  NamedTensors weights = replica_->weights(for_all || output_writer_.is_open());
  const SpillEviction eviction;
  output_writer_.write_weights(name, std::move(weights));
}

void Loop::save() {
  settle(0);
  if (!checkpoints_.begin_save(state_, monotonic_seconds())) return;
  confirm_state();
  if (job_.parallel.shards_parameters()) return save_shards();
  output_writer_.wait();  // First, so that there is only one copy in memory.
  if (output_writer_.is_open() || replica_->saves_together()) output_writer_.save(snapshot(), state_.step);
}

/// Training waits for the disk, since a copy of the state is what sharding is meant to save.
void Loop::save_shards() {
  const std::filesystem::path checkpoint = job_.output / checkpoint_name(state_.step);
  const auto tag = static_cast<uint32_t>(gather_numbers(std::random_device()(), group_).front());
  Shards shards{fmt::format("{}.{:08x}", checkpoint.stem().native(), tag), group_.size()};
  const TensorFile pieces{replica_->save()};
  require_unspoilt(pieces, state_.step);
  shards.write(checkpoint.parent_path(), group_.rank(), pieces);
  gather_numbers(0, group_);
  output_writer_.save_shards(std::move(shards), state_);
}

void Loop::commit() {
  settle(0);
  commit_due_ = false;
  settings_.state_client->commit(state_.step, [this] {
    confirm_state();
    return group_.rank() == 0 || replica_->saves_together() ? snapshot() : TensorFile();
  });
}

TensorFile Loop::snapshot() { return {replica_->save(), {{State::kKey, state_.encode()}}}; }

void Loop::log(const Row& row) {
  std::vector<Row>& rows = state_.latest_rows;
  if (rows.size() == kRowsKept) rows.erase(rows.begin());
  rows.push_back(row);
  output_writer_.log(row);
  if (group_.rank() != 0) return;
  channel::Scores scores{row.step, job_.steps()};
  if (!std::exchange(has_scored_, true)) scores.notes.assign_range(job_.file->notes());
  if (row.eval) {
    scores.values.insert_range(row.eval->metrics);
  } else {
    scores.values["train_loss"] = row.loss;
  }
  supervisor_.report_scores(scores);
}

Row Loop::row_now() const {
  return {.step = state_.step,
          .epoch = (state_.step - 1) / job_.steps_per_epoch(),
          .time = std::round((wall_seconds() - state_.started_at) * 1e6) / 1e6};
}

}  // namespace dtrain::engine
