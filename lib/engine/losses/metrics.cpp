#include "dtrain/engine/losses/metrics.hpp"

#include <algorithm>
#include <cmath>

#include <ATen/ATen.h>

namespace dtrain::engine {
namespace {

enum Tally : uint8_t { kCounted, kRight, kAmongTop, kError, kOutOfRange };

constexpr int64_t kTop = 5;

/// PSNR is defined by the largest value that a pixel can have, which is known only for images in [0, 1].
Tensor outside_unit_range(const Tensor& image) {
  constexpr double kRounding = 1e-3;
  return (image - 0.5).abs() > 0.5 + kRounding;
}

}  // namespace

Metrics::Metrics(const Task& task, const Tree& output, const Tree& target, bool tokens) : task_(task) {
  if (!output.is_tensor() || !target.is_tensor()) return;
  const Tensor& wanted = target.tensor();
  if (task.kind == Task::Kind::kBinary) names_ = {"accuracy"};
  if (task.kind == Task::Kind::kRegression && wanted.dim() == 4 && wanted.is_floating_point() &&
      !outside_unit_range(wanted).any().item<bool>()) {
    names_ = {"psnr"};
  }
  if (task.kind != Task::Kind::kClasses || !labels_fit(target, output.tensor(), *task.class_axis)) return;
  classes_ = output.tensor().size(*task.class_axis);
  if (classes_ > 1) names_.emplace_back("accuracy");
  if (classes_ > kTop) names_.emplace_back("top5_accuracy");
  if (tokens && wanted.dim() > 1) names_.emplace_back("perplexity");
}

bool Metrics::has(const char* name) const { return std::ranges::contains(names_, name); }

Tensor Metrics::tally(const Tree& output, const Tree& target) const {
  const Tensor& given = output.tensor();
  Tensor tallies = at::zeros({kTallies}, given.options().dtype(at::kDouble));
  if (task_.kind != Task::Kind::kClasses) {
    const Tensor wanted = target.tensor().reshape_as(given);
    tallies[kCounted].fill_(wanted.numel());
    if (has("accuracy")) tallies[kRight] = ((given > 0) == (wanted > 0.5)).sum();
    if (!has("psnr")) return tallies;
    tallies[kError] = (given - wanted).square().sum(at::kDouble);
    tallies[kOutOfRange] = outside_unit_range(wanted).sum();
    return tallies;
  }
  const Tensor scores = task_.arrange_scores(given);
  const Tensor all = task_.arrange_target(target.tensor(), given);
  // Labels of no class are possible where no loss reads them, as in distillation from unlabelled samples.
  const Tensor counted = task_.counted(all) & (all >= 0) & (all < classes_);
  const Tensor labels = all.masked_fill(~counted, -1);
  tallies[kCounted] = counted.sum();
  tallies[kRight] = (scores.argmax(1) == labels).sum();
  if (has("top5_accuracy")) {
    tallies[kAmongTop] = (std::get<1>(scores.topk(kTop, 1)) == labels.unsqueeze(1)).sum();
  }
  if (has("perplexity")) {
    tallies[kError] = at::cross_entropy_loss(scores, labels, {}, at::Reduction::None, -1).sum(at::kDouble);
  }
  return tallies;
}

void Metrics::conclude(const double* totals, Evaluation& evaluation) const {
  if (totals[kCounted] == 0) return;
  const auto mean = [&](Tally tally) { return totals[tally] / totals[kCounted]; };
  if (has("accuracy")) evaluation.metrics["accuracy"] = mean(kRight);
  if (has("top5_accuracy")) evaluation.metrics["top5_accuracy"] = mean(kAmongTop);
  if (has("perplexity")) evaluation.metrics["perplexity"] = std::exp(mean(kError));
  if (has("psnr") && totals[kOutOfRange] == 0) evaluation.metrics["psnr"] = -10 * std::log10(mean(kError));
}

}  // namespace dtrain::engine
