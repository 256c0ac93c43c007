#pragma once

#include <string>

#include "dtrain/engine/config/registry.hpp"
#include "dtrain/engine/core/tree.hpp"

namespace dtrain::engine {

/// A tensor of bytes or floats with three dimensions is a CHW image: transforms apply to it, and bytes
/// become floats in [0, 1]. Anything else is batched as it is, by collate().
struct Sample {
  Tree input;
  Tree target;
};

class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;

  /// Called from several threads at once. The same index must always give the same sample.
  virtual Sample get(int64_t index) const = 0;

  /// Names a sample in messages.
  virtual std::string describe(int64_t index) const { return "sample " + std::to_string(index); }

  /// Samples that a check should try besides the first, such as those with the lowest and highest labels.
  virtual std::vector<int64_t> extremes() const { return {}; }
  /// The sorted names of its classes, if they have names.
  virtual std::vector<std::string> classes() const { return {}; }
  /// Gives evaluation data the training data's classes, so that a missing one does not shift the labels.
  virtual void number_classes(const std::vector<std::string>& /*classes*/) {}
};

Registry<Dataset>& datasets();

}  // namespace dtrain::engine
