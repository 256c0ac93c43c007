#include "attempt.hpp"

#include <algorithm>

#include "dtrain/common/clock.hpp"
#include "dtrain/engine/core/spill.hpp"
#include "dtrain/engine/train/agreement.hpp"
#include "selection.hpp"

namespace dtrain::engine {

Attempt::Attempt(const Job& job, Supervisor& supervisor, OutputWriter& output_writer,
                 const Placement& placement, at::Device device)
    : job_(job),
      supervisor_(supervisor),
      output_writer_(output_writer),
      placement_(placement),
      device_(device),
      group_(placement, job.parallel.process_group, device, supervisor.watch()) {}

void Attempt::join(const std::optional<TensorFile>& kept, bool regroups, const NamedTensors& initial) {
  // The job is that of the worker whose state has come furthest, or else rank 0's. Nothing is written before
  // all are known to share it.
  const auto progress = gather_numbers(kept ? state_in(*kept).progress() : -1, group_);
  const auto source = static_cast<int>(std::ranges::max_element(progress) - progress.begin());
  confirm_same_job(job_.identity.shared(), source, device_, group_);
  output_writer_.reopen(placement_);

  state_client_ =
      supervisor_.open_state_client(group_.rank(), regroups && is_replicated(job_.parallel.shard));
  const auto [agreed, saved] = [&] {
    if (job_.parallel.shards_parameters()) return from_shards(initial);
    return progress[source] >= 0 ? from_memory(kept, progress, source) : from_outside();
  }();
  State state = state_in(agreed);
  if (state.step > job_.steps()) {
    throw UsageError("{} has been trained for {} steps, and this job has only {}; choose another output",
                     job_.output.native(), state.step, job_.steps());
  }
  adapt(state, job_);
  const bool finished = is_finished(state, job_);
  output_writer_.begin(state, finished);
  // A GPU is kept a step ahead of the host, unless the host must know before it updates that an exchange was
  // whole, or that gradients did not overflow.
  const Loop::Settings settings{.loading = job_.train.loading(job_.data, job_.samples(), placement_, device_),
                                .runs_ahead = !device_.is_cpu() && !regroups && !job_.train.scaler,
                                .starts_saved = saved,
                                .state_client = state_client_.get()};
  loop_.emplace(job_, supervisor_, output_writer_, group_, settings, std::move(state), agreed.tensors);
  supervisor_.begin_training(!device_.is_cpu());
  if (!finished) output_writer_.messages().started(group_, device_, loop_->replica().describe());
}

Attempt::Origin Attempt::from_memory(const std::optional<TensorFile>& kept,
                                     const std::vector<int64_t>& progress, int source) {
  const auto holders = std::ranges::count(progress, progress[source]);
  if (holders > 1) {
    const bool holds = progress[group_.rank()] == progress[source];
    const int64_t step = gather_numbers(holds ? state_in(*kept).step : 0, group_)[source];
    confirm_same_weights(holds ? std::optional(checksum_of(model_in(*kept))) : std::nullopt, step, group_);
  }
  TensorFile held =
      holders == group_.size() ? *kept : hand_over(kept.value_or(TensorFile()), source, device_, group_);
  output_writer_.messages().going_on(state_in(held).step, fmt::format("the memory of rank {}", source));
  return {std::move(held)};
}

Attempt::Origin Attempt::choose(std::optional<TensorFile> found) {
  std::optional<TensorFile> committed = state_client_ ? state_client_->restore() : std::nullopt;
  const bool is_newer =
      committed && (!found || state_in(*committed).progress() > state_in(*found).progress());
  if (is_newer) {
    found = std::move(committed);
    output_writer_.messages().going_on(state_in(*found).step, "the launcher's memory");
  } else {
    output_writer_.messages().starting_from(found ? std::optional(state_in(*found).step) : std::nullopt,
                                            placement_.attempt);
  }
  const bool saved = gather_numbers(is_newer ? 0 : 1, group_)[0] == 1;
  return {std::move(found).value_or(TensorFile()), saved};
}

Attempt::Origin Attempt::from_outside() {
  auto [found, saved] = choose(output_writer_.load());
  if (found.metadata.empty() && group_.rank() == 0) {
    found.metadata[State::kKey] = State{.started_at = wall_seconds()}.encode();
    for (const auto& [name, tensor] : state_dict(*job_.model)) {
      found.tensors[kModelPrefix + name] = tensor.clone();
    }
  }
  return {hand_over(std::move(found), 0, device_, group_), saved};
}

Attempt::Origin Attempt::from_shards(const NamedTensors& initial) {
  std::optional<TensorFile> checkpoint = output_writer_.load();
  const int64_t step = gather_numbers(checkpoint ? state_in(*checkpoint).step : -1, group_).front();
  if (step >= 0 && !checkpoint) {
    const std::filesystem::path path = job_.output / checkpoint_name(step);
    checkpoint = TensorFile::parse(map_file(path));
    open_shards(*checkpoint, path.parent_path());
  }
  // Rank 0 has brought an old format up to date.
  const TensorFile told =
      hand_over({.metadata = checkpoint.value_or(TensorFile()).metadata}, 0, device_, group_);
  if (checkpoint) checkpoint->metadata = told.metadata;

  Origin origin = choose(std::move(checkpoint));
  const auto progress =
      gather_numbers(origin.state.metadata.empty() ? -1 : state_in(origin.state).progress(), group_);
  if (std::ranges::count(progress, progress.front()) < group_.size()) {
    throw Error("the ranks have found different states to go on from");
  }
  if (progress.front() >= 0) return origin;

  const SpillEviction eviction;
  const auto checksums = gather_numbers(checksum_of(initial), group_);
  const bool differ = std::ranges::count(checksums, checksums.front()) < group_.size();
  origin.state.metadata[State::kKey] = State{.started_at = wall_seconds()}.encode();
  for (const auto& [name, tensor] : initial) {
    if (differ) tensor.copy_(hand_over({{{name, tensor}}}, 0, device_, group_).tensors.at(name));
    origin.state.tensors[kModelPrefix + name] = tensor;
  }
  return origin;
}

bool Attempt::run() try {
  Loader loader(job_.data.train, loop_->settings().loading, job_.steps());
  loop_->run(loader);
  output_writer_.wait();
  const bool finished = is_finished(loop_->state(), job_);
  finished ? finish() : output_writer_.messages().stopped(loop_->state().step);
  group_.close();
  return finished;
} catch (const PythonError&) {
  group_.rethrow_failure();
  throw;
}

void Attempt::finish() {
  const State& state = loop_->state();
  loop_->write_weights("model.safetensors", job_.returns_model);
  std::optional<Evaluation> result = state.evaluated ? state.evaluated->eval : std::nullopt;
  if (!result && job_.data.eval) result = loop_->evaluate();
  gather_numbers(0, group_);  // No rank has succeeded before the file is there.
  if (!job_.checkpoint.best.empty() && state.kept.best.metrics.empty()) {
    output_writer_.messages().no_best_weights();
  }
  outcome_ = {state.step, result};
  output_writer_.messages().finished(state.step, stopped_early(state, job_), result, group_.size());
}

}  // namespace dtrain::engine
