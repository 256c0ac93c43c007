#include "dtrain/engine/train/trainable.hpp"

namespace dtrain::engine {
namespace {

class ModelTrainable : public Trainable {
 public:
  explicit ModelTrainable(TrainableParts parts) : parts_(std::move(parts)) {}

  const std::vector<NamedParameter>& parameters() const override { return parts_.parameters; }
  std::vector<Tensor> buffers() const override { return parts_.model->buffers(); }

  void prepare(at::Device device, bool with_parameters) override {
    for (const auto& model : {parts_.teacher, parts_.model}) {
      if (!model) continue;
      for (const Tensor& parameter : model->parameters()) parameter.set_requires_grad(false);
      model->place(device, parts_.channels_last, with_parameters || model == parts_.teacher);
    }
    for (const NamedParameter& parameter : parts_.parameters) {
      parameter.tensor.set_requires_grad(true);
    }
  }

  void set_training(bool training) override {
    if (parts_.model->is_training() != training) parts_.model->train(training);
  }

  void share_statistics(const std::shared_ptr<StatisticsPool>& pool) override {
    for (const auto& module : parts_.model->modules()) {
      if (auto* layer = module->as<Model>()) layer->share_statistics(pool);
    }
  }

  int64_t terms() const override { return parts_.objective->terms(); }
  std::optional<Tensor> counts(const Batch& batch) const override { return parts_.objective->counts(batch); }
  Objective::Result forward(const Batch& batch) override {
    return (*parts_.objective)(batch, parts_.precision);
  }
  const Metrics& metrics() const override { return parts_.objective->metrics(); }
  bool is_replayable() const override { return !models().has_made_added() && !losses().has_made_added(); }

 private:
  TrainableParts parts_;
};

}  // namespace

std::shared_ptr<Trainable> make_trainable(TrainableParts parts) {
  return std::make_shared<ModelTrainable>(std::move(parts));
}

}  // namespace dtrain::engine
