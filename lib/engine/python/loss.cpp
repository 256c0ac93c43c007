#include "components.hpp"

namespace dtrain::engine::python {
namespace {

class PythonLoss : public Loss {
 public:
  explicit PythonLoss(Object object)
      : object_(std::move(object)), takes_whole_output_(facts().at("takes_whole_output")) {}

  Tensor forward(const Operands& operands) const override {
    Tensor mean = object_.call("forward", {{operands.input, operands.target}}).trees.at(0).tensor();
    const std::optional<Tensor> counted = count(operands.target);
    if (!counted) return mean;
    // A share whose labels are all ignored has no mean.
    return mean.masked_fill(*counted == 0, 0) * (*counted / operands.samples);
  }

  std::optional<Tensor> count(const Tree& target) const override {
    const std::vector<Tree> counted = object_.call("count", {{target}}).trees;
    return counted.empty() ? std::nullopt : std::optional(counted.front().tensor());
  }

  bool takes_whole_output() const override { return takes_whole_output_; }
  std::string describe_mean() const override { return facts().at("mean"); }

  LabelAlignment alignment() const override {
    const Json found = facts();
    const Json& ignored = found.at("ignored_label");
    return {found.at("shift"), ignored.is_null() ? std::nullopt : std::optional<int64_t>(ignored)};
  }

 private:
  Json facts() const { return object_.call("facts").fields; }

  Object object_;
  bool takes_whole_output_;
};

}  // namespace

std::shared_ptr<Loss> wrap_loss(Object object) { return std::make_shared<PythonLoss>(std::move(object)); }

std::shared_ptr<Loss> read_loss(const Options& options) {
  Object object = Object::build("loss", options, {"factor", "input", "target"});
  if (object.call("facts").fields.at("has_parameters")) {
    options.note("",
                 "has parameters of its own, which are not trained. To train them, put them in the model");
  }
  return wrap_loss(std::move(object));
}

}  // namespace dtrain::engine::python
