#include "dtrain/engine/train/evaluate.hpp"

#include <cmath>

#include <ATen/ops/zeros.h>

#include "dtrain/engine/train/agreement.hpp"

namespace dtrain::engine {

std::optional<Evaluation> evaluate(Trainable& trainable, const Split& split, Loader::Settings loading,
                                   Group& group, const std::function<bool()>& give_up, bool in_step) {
  enum Place : uint8_t { kSamples, kGaveUp, kTallies };
  constexpr int64_t kSums = kTallies + Metrics::kTallies;
  const at::NoGradGuard no_grad;
  const Metrics& metrics = trainable.metrics();
  const int64_t terms = trainable.terms();
  const Tensor all = at::zeros({kSums + 2 * terms}, at::device(loading.device).dtype(at::kDouble));
  const Tensor tallies = all.narrow(0, kTallies, Metrics::kTallies);
  const Tensor sums = all.narrow(0, kSums, terms);
  const Tensor counts = all.narrow(0, kSums + terms, terms);

  Batching& batching = loading.batching;
  batching.samples = split.size;
  batching.global_batch = batching.micro_batch * batching.ranks;
  Loader loader(split, loading, batching.steps());
  trainable.set_training(false);
  for (int64_t step = 0; step < batching.steps(); ++step) {
    if (in_step ? std::ranges::contains(gather_numbers(give_up() ? 1 : 0, group), 1) : give_up()) break;
    const Batch batch = loader.batches(step).front();
    if (batch.samples == 0 && !in_step) continue;
    seed_device(loading.device, Random(Purpose::kForward, {split.seed, step, loading.rank}).next());
    const Objective::Result result = trainable.forward(batch);
    if (batch.samples == 0) continue;
    sums.add_(result.sums);
    const auto uneven = trainable.counts(batch);
    uneven ? counts.add_(*uneven) : counts.add_(batch.samples);
    all[kSamples].add_(batch.samples);
    if (!metrics.names().empty()) tallies.add_(metrics.tally(result.output, result.target));
  }
  if (give_up()) all[kGaveUp].fill_(1);

  const Tensor totals = group.total(all);
  const auto* total = totals.const_data_ptr<double>();
  if (total[kGaveUp] > 0) return std::nullopt;
  Evaluation evaluation{.samples = static_cast<int64_t>(total[kSamples])};
  for (int64_t term = kSums; term < kSums + terms; ++term) {
    evaluation.metrics["loss"] += total[term] / total[term + terms];
  }
  // Outputs that are not numbers would still have a largest, and so an accuracy.
  if (!std::isnan(evaluation.metric("loss"))) metrics.conclude(total + kTallies, evaluation);
  return evaluation;
}

void fit_objective(Objective& objective, const Split& split) {
  objective.fit(split.first(2), {split.dataset->is_token_sequence(), split.dataset->may_pad()});
}

void try_samples(const Objective& objective, const Split& split, const std::string& where) {
  const auto run = [&](const Batch& batch, const std::string& place) {
    try {
      objective.try_out(batch);
    } catch (const c10::Error& error) {
      throw UsageError("{}: it does not fit the model: {}", place, error.what_without_backtrace());
    } catch (const Error& error) {
      throw UsageError("{}: {}", place, error.what());
    }
  };
  run(split.first(2), where);
  for (const int64_t index : split.dataset->extremes()) {
    // Twice, since BatchNorm may need two.
    run(split.load(std::array{index, index}, 0),
        fmt::format("{}: {}", where, split.dataset->describe(index)));
  }
}

}  // namespace dtrain::engine
