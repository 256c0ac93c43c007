#pragma once

#include <optional>

#include "dtrain/engine/core/tree.hpp"

namespace dtrain::engine {

/// What a loss takes a model's output to be. The loss, the metrics and predictions all go by it.
struct Task {
  enum class Kind {
    kOther,
    kClasses,  ///< Logits, along one axis.
    kBinary,   ///< Each value is a logit of its own.
    kRegression,
  };

  Kind kind = Kind::kOther;
  std::optional<int64_t> class_axis;  ///< Nothing until the job gives it, or it has been found.
  std::optional<int64_t> ignored_label;

  /// Which of the labels count.
  Tensor counted(const Tensor& labels) const;

  /// Scores, or a probability for each class, with the classes on axis 1 as LibTorch's losses take them.
  Tensor arrange_scores(const Tensor& scores) const;
  /// A target of either form, to go with arrange_scores(scores).
  Tensor arrange_target(const Tensor& target, const Tensor& scores) const;
};

/// What the data tells of where the classes are.
struct AxisHints {
  std::vector<Tree> targets;  ///< Whatever may have a label for each position, most telling first.
  Tree input;
  bool token_sequence = false;
};

/// Axis 1, as in PyTorch's losses, or the last, as in its language models. Nothing if both are possible.
std::optional<int64_t> find_class_axis(const Tensor& scores, const AxisHints& hints);

/// The axis that the job has `given`, counted from the front, or else the one that is found. Throws
/// UsageError, starting with `where`, if there is none.
int64_t settle_class_axis(const std::string& where, std::optional<int64_t> given, const Tensor& scores,
                          const AxisHints& hints);

/// Whether `labels` are whole numbers, one for each position of `scores` but for `axis`.
bool labels_fit(const Tree& labels, const Tensor& scores, int64_t axis);

}  // namespace dtrain::engine
