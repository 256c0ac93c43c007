#pragma once

#include "dtrain/engine/config/registry.hpp"
#include "dtrain/engine/losses/task.hpp"

namespace dtrain::engine {

/// What a loss compares, with reals in fp32 whatever the job's precision.
struct Operands {
  Tree input;   ///< The model's output, unless the job names an inner module.
  Tree target;  ///< The batch's target, unless the job names something else.
  Tree labels;  ///< Always the batch's target.
  Task task;    ///< The loss's own, with its class axis found.
  int64_t samples = 1;
};

/// How a loss lines a sequence's labels up with the model's scores.
struct LabelAlignment {
  int64_t shift = 0;  ///< By how many places a label comes after the scores that predict it.
  std::optional<int64_t> ignored_label;
};

class Loss {
 public:
  virtual ~Loss() = default;

  /// The mean over the samples of one micro-batch. The engine weights it by their number.
  virtual Tensor forward(const Operands& operands) const = 0;

  /// For a loss in which samples count unequally: how much this target counts in all. The engine then
  /// divides by the global batch's total, in place of its number of samples.
  virtual std::optional<Tensor> count(const Tree& /*target*/) const { return std::nullopt; }

  /// What it takes its input to be, which decides the metrics.
  virtual Task task() const { return {}; }

  /// Where the target comes from if the job does not say.
  virtual std::string default_target() const { return "labels"; }

  /// Whether it is given all of a Python model's output, and not just its main_part().
  virtual bool takes_whole_output() const { return false; }
  /// For the metrics, where it has no task().
  virtual LabelAlignment alignment() const { return {}; }
  /// The data set may pad its labels with -100, as PyTorch's do.
  virtual void expect_padding() {}
  /// For the plan: what it is a mean over, if it had to find that out.
  virtual std::string describe_mean() const { return ""; }
};

Registry<Loss>& losses();

}  // namespace dtrain::engine
