#include "dtrain/engine/losses/task.hpp"

#include <ATen/ATen.h>

#include "dtrain/common/error.hpp"

namespace dtrain::engine {
namespace {

bool holds_probabilities(const Tree& target, const Tensor& scores, int64_t axis) {
  return target.is_tensor() && target.tensor().is_floating_point() &&
         target.tensor().sizes() == scores.sizes() &&
         (target.tensor().sum(axis) - 1).abs().max().item<double>() < 1e-2;
}

/// Positions become samples, which takes no copy, where moving the last axis would.
bool flattens(const Task& task, const Tensor& scores) {
  return scores.dim() > 2 && task.class_axis == scores.dim() - 1;
}

}  // namespace

Tensor Task::counted(const Tensor& labels) const {
  return ignored_label ? labels != *ignored_label : at::ones_like(labels, at::kBool);
}

Tensor Task::arrange_scores(const Tensor& scores) const {
  if (flattens(*this, scores)) return scores.flatten(0, -2);
  return class_axis.value_or(1) == 1 ? scores : scores.movedim(*class_axis, 1);
}

Tensor Task::arrange_target(const Tensor& target, const Tensor& scores) const {
  if (target.dim() == scores.dim()) return arrange_scores(target);
  if (!flattens(*this, scores)) return target;
  TORCH_CHECK(target.sizes() == scores.sizes().slice(0, scores.dim() - 1),
              "with the classes on the last axis, the labels must have the shape of the others");
  return target.flatten();
}

bool labels_fit(const Tree& labels, const Tensor& scores, int64_t axis) {
  return labels.is_tensor() && labels.tensor().defined() && labels.tensor().scalar_type() == at::kLong &&
         axis < scores.dim() && scores.size(axis) > 0 &&
         scores.select(axis, 0).sizes() == labels.tensor().sizes();
}

std::optional<int64_t> find_class_axis(const Tensor& scores, const AxisHints& hints) {
  if (scores.dim() <= 2) return 1;
  const int64_t last = scores.dim() - 1;
  for (const Tree& target : hints.targets) {
    const auto fits = [&](int64_t axis) {
      return labels_fit(target, scores, axis) || holds_probabilities(target, scores, axis);
    };
    if (fits(1) != fits(last)) return fits(1) ? 1 : last;
  }
  if (hints.token_sequence) return last;
  const Tree& input = hints.input;
  const bool images = input.is_tensor() && input.tensor().dim() == 4 && input.tensor().is_floating_point();
  return images && scores.dim() == 4 ? std::optional<int64_t>(1) : std::nullopt;
}

int64_t settle_class_axis(const std::string& where, std::optional<int64_t> given, const Tensor& scores,
                          const AxisHints& hints) {
  const std::string shape = Tree(scores).describe();
  if (scores.dim() < 2) throw UsageError("{}: it needs a score for each class, and gets {}", where, shape);
  const auto axis =
      given ? std::optional(*given < 0 ? *given + scores.dim() : *given) : find_class_axis(scores, hints);
  if (!axis) {
    throw UsageError("{}: the classes of {} could be on axis 1 or on the last. Set class_axis to 1 or to -1",
                     where, shape);
  }
  if (*axis < 1 || *axis >= scores.dim()) {
    throw UsageError("{}: class_axis is {}, and {} has no such axis besides the batch's", where, *given,
                     shape);
  }
  return *axis;
}

}  // namespace dtrain::engine
