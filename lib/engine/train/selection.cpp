#include "selection.hpp"

namespace dtrain::engine {
namespace {

/// Earlier stages may have other losses, so only the last one's evaluations compete.
bool in_last_stage(const State& state, const Job& job) { return state.step > job.stages.back().first_step; }

bool out_of_patience(const State& state, const Job& job) {
  const auto& stopping = job.train.early_stopping;
  return stopping && state.stopping.evaluations_since >= stopping->patience;
}

}  // namespace

void adapt(State& state, const Job& job) {
  if (!job.train.scaler) state.scaler.reset();
  if (job.train.scaler && !state.scaler) state.scaler = {.scale = job.train.scaler->init_scale};

  // The kept weights' evaluation has all their metrics, so they stay until something beats them in the new
  // one.
  state.kept.metric = job.checkpoint.best;
  const std::string watched = job.train.early_stopping ? job.train.early_stopping->metric : "";
  if (!state.stopping.metric.empty() && state.stopping.metric != watched) state.stopping = {};
  state.stopping.metric = watched;
}

bool is_best(const Evaluation& evaluation, const State& state, const Job& job) {
  return in_last_stage(state, job) && !state.kept.metric.empty() &&
         evaluation.beats(state.kept.best, state.kept.metric, 0);
}

void observe(const Evaluation& evaluation, State& state, const Job& job) {
  if (is_best(evaluation, state, job)) state.kept.best = evaluation;
  // An evaluation that only marks the job's end must not change how a longer job goes on from there.
  if (!job.evaluates_regularly_after(state.step)) return;
  if (job.train.early_stopping && in_last_stage(state, job)) {
    state.stopping.observe(evaluation, job.train.early_stopping->min_delta);
  }
  const Scheduler& scheduler = job.stage_after(state.step - 1).schedule.scheduler();
  scheduler.observe(evaluation.metric(scheduler.metric()), state.schedule);
}

bool stopped_early(const State& state, const Job& job) {
  return state.concluded < job.steps() && out_of_patience(state, job);
}

bool is_finished(const State& state, const Job& job) {
  return state.concluded >= job.steps() || out_of_patience(state, job);
}

}  // namespace dtrain::engine
