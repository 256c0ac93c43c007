#include <ATen/ATen.h>

#include "dtrain/engine/losses/loss.hpp"

namespace dtrain::engine {
namespace {

constexpr int64_t kPadding = -100;
constexpr int64_t kNoLabel = std::numeric_limits<int64_t>::min();

/// Broadcasting would hide a mistake, so shapes must agree, but for a column against a flat list.
Tensor matching_target(const Operands& operands) {
  const Tensor& input = operands.input.tensor();
  Tensor target = operands.target.tensor().to(at::kFloat);
  if (target.dim() == 1 && input.dim() == 2 && input.size(1) == 1) target = target.unsqueeze(1);
  TORCH_CHECK(input.sizes() == target.sizes(), "their shapes differ");
  return target;
}

Task read_classes(const Options& options) {
  Task task{.kind = Task::Kind::kClasses};
  // With 1 as the default here, the settings hold only an axis that is not PyTorch's.
  if (options.has("class_axis")) task.class_axis = options.integer("class_axis", 1, {-8, 8});
  return task;
}

Tensor cross_entropy(const Operands& operands, const Tensor& target,
                     const std::optional<Tensor>& weights = {}, int64_t reduction = at::Reduction::Mean,
                     double smoothing = 0) {
  const Task& task = operands.task;
  const Tensor& scores = operands.input.tensor();
  const bool soft = target.is_floating_point();
  TORCH_CHECK(!soft || target.dim() != scores.dim() - 1,
              "class labels must be whole numbers; save them as int64");
  TORCH_CHECK(!soft || task.ignored_label.value_or(kPadding) == kPadding,
              "ignore_index needs labels that are whole numbers");
  try {
    // LibTorch takes no other ignore_index with probabilities for labels.
    return at::cross_entropy_loss(task.arrange_scores(scores), task.arrange_target(target, scores), weights,
                                  reduction, soft ? kPadding : task.ignored_label.value_or(kNoLabel),
                                  smoothing);
  } catch (const c10::IndexError& error) {
    throw UsageError("a label does not fit the model's {} classes, which count from 0: {}",
                     scores.size(*task.class_axis), error.what_without_backtrace());
  }
}

class CrossEntropy : public Loss {
 public:
  explicit CrossEntropy(const Options& options)
      : task_(read_classes(options)), smoothing_(options.number("label_smoothing", 0, kFraction)) {
    if (options.has("ignore_index")) {
      task_.ignored_label = options.integer("ignore_index", kRequired, kAnyNumber);
    }
    options.choice("reduction", "mean", {"mean"});
    if (options.has("weight")) weights_ = at::tensor(options.numbers("weight")).to(at::kFloat);
  }

  Tensor forward(const Operands& operands) const override {
    const Tensor& labels = operands.target.tensor();
    if (!uneven(labels)) {
      return cross_entropy(operands, labels, weights_on(labels), at::Reduction::Mean, smoothing_);
    }
    return cross_entropy(operands, labels, weights_on(labels), at::Reduction::Sum, smoothing_) /
           labels.size(0);
  }

  std::optional<Tensor> count(const Tree& labels) const override {
    if (!labels.is_tensor() || !uneven(labels.tensor())) return std::nullopt;
    const Tensor counted = task_.counted(labels.tensor());
    const auto weights = weights_on(counted);
    if (!weights) return counted.sum(at::kFloat);
    return (weights->take(labels.tensor().clamp(0, weights->numel() - 1)) * counted).sum();
  }

  Task task() const override { return task_; }
  void expect_padding() override { task_.ignored_label = task_.ignored_label.value_or(kPadding); }

 private:
  bool uneven(const Tensor& labels) const {
    return !labels.is_floating_point() && (weights_ || task_.ignored_label);
  }

  std::optional<Tensor> weights_on(const Tensor& neighbour) const {
    if (weights_) weights_ = weights_->to(neighbour.device());
    return weights_;
  }

  Task task_;
  double smoothing_;
  mutable std::optional<Tensor> weights_;  ///< Moves to the device on first use.
};

template <Tensor (*Distance)(const Tensor&, const Tensor&, int64_t),
          Task::Kind Kind = Task::Kind::kRegression>
class Elementwise : public Loss {
 public:
  explicit Elementwise(const Options& options) { options.choice("reduction", "mean", {"mean"}); }

  Tensor forward(const Operands& operands) const override {
    return Distance(operands.input.tensor(), matching_target(operands), at::Reduction::Mean);
  }

  Task task() const override { return {.kind = Kind}; }
};

Tensor binary_cross_entropy(const Tensor& logits, const Tensor& target, int64_t reduction) {
  return at::binary_cross_entropy_with_logits(logits, target, {}, {}, reduction);
}

/// Hinton et al., 2015: alpha * CE(labels) + beta * T^2 * KL(teacher || student), both softened by T.
class KnowledgeDistillation : public Loss {
 public:
  explicit KnowledgeDistillation(const Options& options)
      : task_(read_classes(options)),
        temperature_(options.number("temperature", kRequired, kPositive)),
        alpha_(options.number("alpha", 0, kFraction)),
        beta_(options.number("beta", 1 - alpha_)) {}

  Tensor forward(const Operands& operands) const override {
    const auto softened = [&](const Tensor& logits) {
      return (operands.task.arrange_scores(logits) / temperature_).log_softmax(1);
    };
    const Tensor student = softened(operands.input.tensor());
    const Tensor teacher = softened(matching_target(operands));
    const Tensor soft =
        (teacher.exp() * (teacher - student)).sum(1).mean() * (beta_ * temperature_ * temperature_);
    return alpha_ == 0 ? soft : soft + alpha_ * cross_entropy(operands, operands.labels.tensor());
  }

  std::string default_target() const override { return "teacher"; }
  Task task() const override { return task_; }

 private:
  Task task_;
  double temperature_;
  double alpha_;
  double beta_;
};

/// Zagoruyko and Komodakis, 2017: compares where two feature maps are active, whatever their channels.
class AttentionTransfer : public Loss {
 public:
  explicit AttentionTransfer(const Options& options)
      : as_in_paper_(options.choice("mode", "code", {"code", "paper"}) == "paper") {}

  Tensor forward(const Operands& operands) const override {
    const Tensor student = attention(operands.input.tensor());
    const Tensor teacher = attention(operands.target.tensor());
    TORCH_CHECK(student.sizes() == teacher.sizes(), "their heights and widths differ");
    return as_in_paper_ ? (student - teacher).norm(2, 1).mean() : at::mse_loss(student, teacher);
  }

  std::string default_target() const override { return "teacher"; }

 private:
  static Tensor attention(const Tensor& features) {
    TORCH_CHECK(features.dim() >= 3, "it needs feature maps: name inner modules as its input and target");
    const Tensor energy = features.square().mean(1).flatten(1);
    return energy / energy.norm(2, 1, /*keepdim=*/true).clamp_min(1e-12);
  }

  bool as_in_paper_;
};

}  // namespace

Registry<Loss>& losses() {
  using Losses = Registry<Loss>;
  static Losses registry{
      {"CrossEntropyLoss", Losses::construct<CrossEntropy>},
      {"BCEWithLogitsLoss", Losses::construct<Elementwise<binary_cross_entropy, Task::Kind::kBinary>>},
      {"MSELoss", Losses::construct<Elementwise<at::mse_loss>>},
      {"L1Loss", Losses::construct<Elementwise<at::l1_loss>>},
      {"KDLoss", Losses::construct<KnowledgeDistillation>},
      {"ATLoss", Losses::construct<AttentionTransfer>},
  };
  return registry;
}

}  // namespace dtrain::engine
