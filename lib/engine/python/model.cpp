#include "components.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/engine/models/batch_norm.hpp"
#include "dtrain/engine/train/weights.hpp"

namespace dtrain::engine::python {
namespace {

/// Mirrors a torch.nn.Module under the same names, with the very same tensors. Only Python calls it.
class Submodule : public Model {
 public:
  Submodule(Object model, std::string path) : model_(std::move(model)), path_(std::move(path)) {}

  bool is_called() const override { return is_called_; }
  void mark_called() { is_called_ = true; }

  /// The module at a dotted path below this one, which is added if need be.
  Submodule& descend(std::string_view path) {
    if (path.empty()) return *this;
    const auto [name, rest] = split_once(path, '.').value_or(std::pair(path, ""));
    Submodule*& child = by_name_[std::string(name)];
    if (child == nullptr) {
      const std::string whole = fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", name);
      child = register_module(std::string(name), std::make_shared<Submodule>(model_, whole)).get();
    }
    return child->descend(rest);
  }

 protected:
  const Object& model() const { return model_; }

 private:
  Tree forward(const Tree&) override { throw Error("{} can only be called by its model", path_); }

  void start_reporting() override {
    if (std::exchange(reports_, true)) return;
    model_.call("report", {.fields = {{"path", path_}, {"callback", on_call_.handle()}}});
  }

  Object model_;
  std::string path_;
  bool is_called_ = false;
  bool reports_ = false;
  std::map<std::string, Submodule*> by_name_;
  Callback on_call_{[this](const Message& call) {
    call.fields.at("leaving") ? leave(call.trees.at(0)) : enter(call.trees.at(0));
    return Message();
  }};
};

class PythonModel : public Submodule {
 public:
  explicit PythonModel(const Object& object) : Submodule(object, "") {
    const Json layout = object.call("layout").fields;
    const std::vector<Tree> tensors = object.call("tensors").trees;
    for (const Json& module : layout.at("modules")) {
      Submodule& mirror = descend(module.at("path").get<std::string>());
      if (module.at("is_called")) mirror.mark_called();
    }
    for (const auto& [entry, tree] : std::views::zip(layout.at("tensors"), tensors)) {
      Submodule& owner = descend(entry.at("path").get<std::string>());
      const Tensor& tensor = tree.tensor();
      entry.at("is_parameter") ? owner.register_parameter(entry.at("name"), tensor, tensor.requires_grad())
                               : owner.register_buffer(entry.at("name"), tensor);
    }
    has_statistics_ = layout.at("has_statistics");
    insists_on_sharing_ = layout.at("has_sync_batch_norm");
    takes_tokens_ = layout.at("takes_tokens");
  }

  void train(bool on) override {
    Submodule::train(on);
    model().call("train", {.fields = {{"on", on}}});
  }

  /// Weights keep their strides, which Python code may count on. A convolution follows its input's.
  void place(at::Device device, bool channels_last, bool with_parameters) override {
    for (const Tensor& tensor : buffers()) tensor.set_data(tensor.to(device));
    for (const Tensor& tensor : with_parameters ? parameters() : std::vector<Tensor>()) {
      tensor.set_data(tensor.detach().to(device));
    }
    model().call("place", {.fields = {{"device", device.str()},
                                      {"channels_last", channels_last},
                                      {"is_sharded", !with_parameters}}});
  }

  bool takes_tokens() const override { return takes_tokens_; }
  bool has_statistics() const override { return has_statistics_; }
  bool insists_on_sharing() const override { return insists_on_sharing_; }

  void share_statistics(const std::shared_ptr<StatisticsPool>& pool) override {
    pool_ = pool;
    model().call("share_statistics", {.fields = {{"callback", pool ? normalise_.handle() : 0}}});
  }

  std::shared_ptr<Loss> own_loss() override {
    return wrap_loss(Object(model().call("own_loss").fields.at("handle")));
  }

  Tree with_loss(const Batch& batch) override {
    return model().call("with_loss", {{batch.input, batch.target}}).trees;
  }

  SidecarFiles sidecar_files() const override {
    const Json files = model().call("sidecar_files").fields;
    return {files.at("texts"), files.at("weights")};
  }

  std::vector<std::string> classes() const override { return model().call("classes").fields.at("names"); }

 private:
  Tree forward(const Tree& input) override { return model().call("forward", {{input}}).trees.at(0); }

  bool has_statistics_ = false;
  bool insists_on_sharing_ = false;
  bool takes_tokens_ = false;
  std::shared_ptr<StatisticsPool> pool_;
  Callback normalise_{[this](const Message& call) {
    const auto given = [&](size_t place) {
      return call.trees.at(place).is_tensor() ? call.trees[place].tensor() : Tensor();
    };
    const auto pooled = normalise_across_ranks(given(0), given(1), given(2), call.fields.at("eps"), pool_);
    return Message{{pooled.output, pooled.mean, pooled.unbiased_variance}};
  }};
};

}  // namespace

std::shared_ptr<Model> read_model(const Options& options) {
  std::vector<std::string> reserved{"frozen", "skip_weights"};
  if (has_weights(options)) reserved.emplace_back("weights");
  return std::make_shared<PythonModel>(Object::build("model", options, reserved));
}

}  // namespace dtrain::engine::python
