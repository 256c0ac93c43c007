#include "replica.hpp"

#include <cmath>

#include <ATen/ATen.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/autograd.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/engine/checkpoint/checkpoints.hpp"
#include "dtrain/engine/device/gpu_runtime.hpp"
#include "dtrain/engine/parallel/full_sharding.hpp"
#include "dtrain/engine/train/evaluate.hpp"

namespace dtrain::engine {
namespace {

/// An unused parameter holds its bucket back, which would change its order among SyncBatchNorm's collectives.
bool may_overlap(const ParallelOptions& options) {
  return !options.shards_parameters() && (!options.sync_batch_norm || !options.ddp.find_unused_parameters);
}

Tree pass_inputs(const Batch& batch, const Tensor& weights, double scale) {
  return Tree::List{batch.input, batch.target, weights, at::full({}, scale, weights.options())};
}

}  // namespace

Replica::Replica(const Job& job, const Stage& stage, at::Device device, Group& group)
    : job_(job),
      stage_(stage),
      trainable_(*stage.trainable),
      device_(device),
      group_(group),
      sharding_(make_sharding()),
      buffers_(trainable_.buffers(), device),
      gradients_(*sharding_, job.parallel.ddp.exchange_type, may_overlap(job.parallel)),
      optimizer_(sharding_->parameters(), stage.groups, stage.schedule.rates({}), gradients_.owned()),
      is_prepared_(device.is_cpu()) {
  if (!job.parallel.sync_batch_norm || group.size() == 1) return;
  pool_ = std::make_shared<StatisticsPool>(
      StatisticsPool{[&group](const Tensor& sums) { group.all_reduce(sums).wait(); }});
  trainable_.share_statistics(pool_);
}

std::unique_ptr<Sharding> Replica::make_sharding() {
  const ParallelOptions& parallel = job_.parallel;
  trainable_.prepare(device_, /*with_parameters=*/!parallel.shards_parameters());
  if (parallel.shards_parameters()) {
    return FullSharding::make(*job_.model, trainable_.parameters(), parallel.blocks, device_, group_);
  }
  return Sharding::make(parallel.shard, *job_.model, trainable_.parameters(), parallel.ddp.bucket_bytes,
                        group_);
}

Replica::~Replica() { trainable_.share_statistics(nullptr); }

/// One over what the global batch counts for in each term of the loss.
Tensor Replica::term_weights(const std::vector<Batch>& rounds, int64_t global_samples) {
  Tensor counts;
  for (const Batch& batch : rounds) {
    const auto uneven = trainable_.counts(batch);
    if (!uneven) return at::full({1}, 1.0 / static_cast<double>(global_samples), device_);
    counts = counts.defined() ? counts + *uneven : *uneven;
  }
  group_.all_reduce(counts).wait();
  return counts.reciprocal().masked_fill_(counts == 0, 0);
}

void Replica::backward(const std::vector<Batch>& rounds, int64_t global_samples, int64_t step, double scale) {
  trainable_.set_training(true);
  const Tensor weights = term_weights(rounds, global_samples);
  loss_ = at::zeros({}, weights.options());
  for (int64_t round = 0; round < std::ssize(rounds); ++round) {
    const Batch& batch = rounds[round];
    // A rank without samples is needed only where the model has collectives in it.
    if (batch.samples == 0 && !pool_ && !sharding_->holds_pieces()) continue;
    if (pool_) pool_->standing_in = batch.samples == 0;
    if (!std::exchange(is_prepared_, true)) prepare_gpu(batch, weights);
    seed_device(device_, Random(Purpose::kForward, {job_.seed, step, round, group_.rank()}).next());
    if (round + 1 == std::ssize(rounds)) gradients_.expect_last_pass();
    loss_ += replay_ ? replayed_pass(batch, weights, scale) : pass(batch, weights, scale);
    gradients_.store_held();
  }
}

Tensor Replica::pass(const Batch& batch, const Tensor& weights, double scale) {
  sharding_->begin_pass([this](size_t bucket) { gradients_.send(bucket); });
  const Tensor loss = (trainable_.forward(batch).sums * weights).sum();
  sharding_->begin_backward();
  if (loss.requires_grad()) {
    const Tensor gradient = at::full({}, scale, loss.options());
    interpreter() != nullptr ? interpreter()->backward(loss, gradient) : loss.backward(gradient);
  }
  sharding_->end_pass();
  return loss.detach();
}

std::optional<Evaluation> Replica::evaluate(const Split& split, const Loader::Settings& loading,
                                            const std::function<bool()>& give_up) {
  sharding_->begin_pass(nullptr);
  auto result =
      engine::evaluate(trainable_, split, loading, group_, give_up, /*in_step=*/sharding_->holds_pieces());
  sharding_->end_pass();
  return result;
}

/// A trial pass shows whether each kernel is repeatable, and how much memory a graph would hold.
void Replica::prepare_gpu(const Batch& batch, const Tensor& weights) {
  const Tree inputs = pass_inputs(batch, weights, 1);
  const auto function = [&](const Tree& given) { return differentiate(given, batch.samples); };
  const auto try_pass = [&] {  // On a copy, since a first layer may work in place.
    const Tree copy = inputs.transform([](const Tensor& leaf) { return leaf.clone(); });
    if (may_replay()) return static_cast<void>(function(copy));
    pass({copy.list()[0], copy.list()[1], batch.samples}, weights, 1);
  };
  try {
    try_pass();
  } catch (const std::exception& error) {
    unrepeatable_ = unrepeatable_operation(error.what());
    if (!unrepeatable_) throw;
    require_same_bits(false);
    sharding_->end_pass();
    try_pass();
  }
  gradients_.discard();
  if (job_.train.cuda_graph.value_or(may_replay() && gains_by_replay())) replay_.emplace(inputs, function);
  buffers_.roll_back();
}

bool Replica::may_replay() const {
  return job_.train.cuda_graph.value_or(trainable_.is_replayable() && !sharding_->holds_pieces());
}

/// A graph keeps a pass's memory for itself, and no bucket leaves before all of it has run.
bool Replica::gains_by_replay() const {
  const bool loses_overlap = group_.size() > 1 && sharding_->parameters().buckets().size() > 1;
  return !pool_ && !loses_overlap && gpu_runtime()->peak_over_free_memory(device_) < 0.25;
}

/// Each parameter's gradient, laid out as it is, and then the loss.
std::vector<Tensor> Replica::differentiate(const Tree& inputs, int64_t samples) {
  const Tree::List& parts = inputs.list();
  const Tensor loss = (trainable_.forward({parts[0], parts[1], samples}).sums * parts[2].tensor()).sum();
  const auto parameters = trainable_.parameters() | std::views::transform(&NamedParameter::tensor) |
                          std::ranges::to<std::vector>();
  std::vector<Tensor> results(parameters.size());
  if (loss.requires_grad()) {
    results =
        torch::autograd::grad({loss}, parameters, {parts[3].tensor()}, {}, false, /*allow_unused=*/true);
  }
  for (auto&& [gradient, parameter] : std::views::zip(results, parameters)) {
    if (gradient.defined() && gradient.is_sparse()) gradient = gradient.to_dense();
    if (gradient.defined() && gradient.strides() != parameter.strides()) {
      gradient = at::empty_like(parameter).copy_(gradient);
    }
  }
  results.push_back(loss.detach());
  return results;
}

/// The graph serves batches of the shape that it was recorded from.
Tensor Replica::replayed_pass(const Batch& batch, const Tensor& weights, double scale) {
  const Tree inputs = pass_inputs(batch, weights, scale);
  if (!replay_->fits(inputs)) return pass(batch, weights, scale);
  const std::vector<Tensor>& results = replay_->run(inputs);
  for (size_t i = trainable_.parameters().size(); i-- > 0;) {
    if (results[i].defined()) gradients_.add(i, results[i]);
  }
  return results.back();
}

Summary Replica::exchange(Flags flags) {
  sharding_->parameters().require_in_place();
  used_ = gradients_.flush();
  const int64_t head = Summary::kFlags + group_.size() + std::ssize(used_);
  Tensor own = at::zeros({head}, at::TensorOptions(at::kDouble).pinned_memory(!device_.is_cpu()));
  auto* values = own.mutable_data_ptr<double>();
  values[0] = flags.stop ? 1 : 0;
  values[1] = flags.still_saving ? 1 : 0;
  values[2] = flags.save ? 1 : 0;
  values[3] = buffers_.may_have_changed() ? 1 : 0;
  values[4] = flags.not_due ? 1 : 0;
  std::ranges::copy(used_, values + Summary::kFlags + group_.size());

  const Tensor all = at::zeros({head + buffers_.size()}, at::device(device_).dtype(at::kDouble));
  all.narrow(0, 0, head).copy_(own, /*non_blocking=*/true);
  all[Summary::kFlags + group_.rank()].copy_(loss_);
  summed_buffers_ = all.narrow(0, head, buffers_.size());
  if (group_.rank() == 0) buffers_.pack(summed_buffers_);
  Work summing = group_.all_reduce(all);
  gradients_.finish();
  summing.wait();
  return {group_.download(all.narrow(0, 0, head)), group_.size()};
}

void Replica::await(const Summary& summary) {
  summary.await(group_);
  if (summary.buffers_may_have_changed()) track_buffers();
}

void Replica::await_after_update(const Summary& summary) {
  await(summary);
  if (summary.buffers_may_have_changed()) buffers_.adopt(summed_buffers_);
}

/// Agrees on which buffers travel from now on, and exchanges this step's again with those among them.
void Replica::track_buffers() {
  buffers_.track(group_.total(buffers_.changes()));
  summed_buffers_ = at::zeros({buffers_.size()}, at::device(device_).dtype(at::kDouble));
  if (buffers_.size() == 0) return;
  if (group_.rank() == 0) buffers_.pack(summed_buffers_);
  group_.all_reduce(summed_buffers_).wait();
  group_.receive(group_.download(summed_buffers_.narrow(0, 0, 1)));  // This one must be whole too.
}

/// A rank that used every parameter knows the answer, so on a GPU the usual step does not wait for it.
void Replica::resolve_unused(const Summary& summary) {
  if (!std::ranges::contains(used_, false)) return;
  summary.await(group_);
  std::vector<std::string> unused;
  for (size_t i = 0; i < used_.size(); ++i) {
    used_[i] = summary.used(i);
    if (!used_[i]) unused.push_back(trainable_.parameters()[i].name);
  }
  if (unused.size() == used_.size()) {
    std::vector<std::string> labels;
    labels.reserve(stage_.groups.size());
    for (const ParameterGroup& group : stage_.groups) labels.push_back(group.label);
    throw UsageError(
        "no parameter of the optimizer's groups ({}) got a gradient: the loss depends on none of them",
        fmt::join(labels, "; "));
  }
  if (!unused.empty() && !job_.parallel.ddp.find_unused_parameters) {
    throw UsageError("{} got no gradient; freeze them, or set parallel.ddp.find_unused_parameters",
                     fmt::join(unused, ", "));
  }
}

bool Replica::unscale_and_clip(double scale) {
  const TrainOptions& train = job_.train;
  const Tensor& gradient = gradients_.owned();
  if (scale != 1) gradient.mul_(1 / scale);
  if (train.scaler || train.clip_norm) {
    const Tensor norm = gradients_.squared_norm().sqrt();
    if (train.scaler && !std::isfinite(group_.receive(group_.download(norm)).item<double>())) return false;
    if (train.clip_norm) gradient.mul_((*train.clip_norm / (norm + 1e-6)).clamp_max(1));
  }
  if (train.clip_value) gradient.clamp_(-*train.clip_value, *train.clip_value);
  return true;
}

bool Replica::update(const Summary& summary, const std::vector<Rate>& rates, double scale) {
  resolve_unused(summary);
  if (!unscale_and_clip(scale)) {
    buffers_.roll_back();
    return false;
  }
  buffers_.adopt(summed_buffers_);
  optimizer_.step(rates, used_);
  sharding_->share_updates();
  return true;
}

NamedTensors Replica::weights(bool wanted) {
  buffers_.roll_back();
  return sharding_->weights(wanted);
}

NamedTensors Replica::save() {
  buffers_.roll_back();
  NamedTensors tensors = sharding_->save(kModelPrefix);
  optimizer_.save(tensors, *sharding_);
  return tensors;
}

void Replica::load(const NamedTensors& tensors) {
  sharding_->load(tensors, kModelPrefix);
  buffers_.adopt_all();
  optimizer_.load(tensors);
}

std::string Replica::describe() const {
  return fmt::format("{} and {} of optimizer state", sharding_->describe(),
                     bytes_text(optimizer_.state_bytes()));
}

}  // namespace dtrain::engine
