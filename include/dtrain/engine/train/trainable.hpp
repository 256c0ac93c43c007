#pragma once

#include "dtrain/engine/losses/objective.hpp"
#include "dtrain/engine/models/batch_norm.hpp"
#include "dtrain/engine/parallel/flat_parameters.hpp"

namespace dtrain::engine {

/// All that training and evaluation know of a model and its loss, in one stage.
class Trainable {
 public:
  virtual ~Trainable() = default;

  /// Those to train, in fp32. Their memory is replaced, so nothing may keep a pointer into it.
  virtual const std::vector<NamedParameter>& parameters() const = 0;
  virtual std::vector<Tensor> buffers() const = 0;

  /// Moves everything to the device, but for the model's parameters unless `with_parameters`. Only
  /// parameters() are left requiring gradients.
  virtual void prepare(at::Device device, bool with_parameters) = 0;
  virtual void set_training(bool training) = 0;
  /// Makes its BatchNorms pool their statistics, or with null stop doing so.
  virtual void share_statistics(const std::shared_ptr<StatisticsPool>& pool) = 0;

  /// The loss is a sum of terms, each of which is a mean over the global batch: see Objective.
  virtual int64_t terms() const = 0;
  virtual std::optional<Tensor> counts(const Batch& batch) const = 0;
  virtual Objective::Result forward(const Batch& batch) = 0;
  virtual const Metrics& metrics() const = 0;

  /// Whether passes on batches of one shape are known to launch the same kernels, and to do nothing else.
  virtual bool is_replayable() const { return false; }
};

struct TrainableParts {
  std::shared_ptr<Model> model;
  std::shared_ptr<Model> teacher;  ///< May be null.
  std::shared_ptr<const Objective> objective;
  std::vector<NamedParameter> parameters;
  at::ScalarType precision;
  bool channels_last;
};
std::shared_ptr<Trainable> make_trainable(TrainableParts parts);

}  // namespace dtrain::engine
