#include "evaluation.hpp"

#include <ATen/ops/zeros.h>

namespace dtrain::engine {

bool classifies(const Tree& output, const Tree& target) {
  if (!output.is_tensor() || !target.is_tensor()) return false;
  const Tensor& scores = output.tensor();
  const Tensor& labels = target.tensor();
  return labels.scalar_type() == at::kLong && scores.dim() == labels.dim() + 1 && scores.size(1) > 1 &&
         scores.select(1, 0).sizes() == labels.sizes();
}

std::optional<Evaluation> evaluate(const Job& job, const Objective& objective, Loader::Settings loading,
                                   Group& group, const std::function<bool()>& give_up) {
  enum Tally : uint8_t { kRight, kLabelled, kSamples, kGaveUp, kTallies };
  const at::NoGradGuard no_grad;
  const int64_t terms = objective.terms();
  const Tensor all = at::zeros({kTallies + 2 * terms}, at::device(loading.device).dtype(at::kDouble));
  const Tensor sums = all.narrow(0, kTallies, terms);
  const Tensor counts = all.narrow(0, kTallies + terms, terms);

  Batching& batching = loading.batching;
  batching.samples = job.data.eval->size();
  batching.global_batch = batching.micro_batch * batching.ranks;
  Loader loader(*job.data.eval, loading, 0, batching.steps());
  job.model->eval();
  for (int64_t step = 0; step < batching.steps() && !give_up(); ++step) {
    const Batch batch = loader.next().front();
    if (batch.samples == 0) continue;
    const Objective::Result result = objective(batch, job.train.precision);
    sums.add_(result.sums);
    const auto uneven = objective.counts(batch);
    if (uneven) {
      counts.add_(*uneven);
    } else {
      counts.add_(batch.samples);
    }
    all[kSamples].add_(batch.samples);
    if (!classifies(result.output, batch.target)) continue;
    const Tensor& labels = batch.target.tensor();
    all[kRight].add_((result.output.tensor().argmax(1) == labels).sum());
    all[kLabelled].add_(((labels >= 0) & (labels < result.output.tensor().size(1))).sum());
  }
  if (give_up()) all[kGaveUp].fill_(1);

  const Tensor totals = group.total(all);
  const auto* total = totals.const_data_ptr<double>();
  if (total[kGaveUp] > 0) return std::nullopt;
  Evaluation evaluation{.samples = static_cast<int64_t>(total[kSamples])};
  for (int64_t term = kTallies; term < kTallies + terms; ++term) {
    evaluation.loss += total[term] / total[term + terms];
  }
  if (total[kLabelled] > 0) evaluation.accuracy = total[kRight] / total[kLabelled];
  return evaluation;
}

}  // namespace dtrain::engine
