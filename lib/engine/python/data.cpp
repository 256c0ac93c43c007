#include "components.hpp"
#include "dtrain/common/phrases.hpp"

namespace dtrain::engine::python {
namespace {

constexpr size_t kClassesListed = 8;

class PythonDataset : public Dataset {
 public:
  explicit PythonDataset(Object object) : object_(std::move(object)), facts_(object_.call("facts").fields) {}

  const Object& object() const { return object_; }

  int64_t size() const override { return facts_.at("size"); }
  Sample get(int64_t) const override { throw Error("a Python data set is read only through its pipeline"); }
  std::vector<std::string> classes() const override { return facts_.at("classes"); }
  Settings fingerprints() const override { return {{"contents", facts_.at("contents")}}; }
  bool may_pad() const override { return true; }

  void number_classes(const std::vector<std::string>& names) override {
    if (classes().empty() || classes() == names) return;
    throw UsageError(
        "its classes ({}) are not those of the training data ({}), so its labels would mean others",
        some_of(classes(), kClassesListed), some_of(names, kClassesListed));
  }

 private:
  Object object_;
  Json facts_;
};

/// It holds a place in the list. The pipeline has applied it before any built-in transform runs.
class PythonTransform : public Transform {
 public:
  explicit PythonTransform(Object object) : object_(std::move(object)) {}

  const Object& object() const { return object_; }

  void apply(Scene&, Random&) const override {}
  std::string describe_value_change() const override {
    return object_.call("facts").fields.at("value_change");
  }

 private:
  Object object_;
};

class PythonPipeline : public Pipeline {
 public:
  PythonPipeline(const Split& split, Json plan, const Options& collating)
      : dataset_(split.dataset), collates_(plan.at("collates")) {
    const auto* own = dynamic_cast<const PythonDataset*>(dataset_.get());
    plan["dataset"] = own != nullptr ? Json(own->object().handle()) : Json();
    plan["callback"] = get_.handle();
    const Json made = Object::host().call("pipeline", {.fields = std::move(plan)}).fields;
    object_.emplace(made.at("handle"));
    identify_arguments(collating, made);
  }

  void start(int threads) override { object_->call("start", {.fields = {{"processes", threads}}}); }
  bool collates() const override { return collates_; }

  std::vector<Sample> load(std::span<const int64_t> samples, std::span<const uint64_t> seeds) const override {
    const std::vector<Tree> trees =
        object_->call("load", {.fields = {{"indices", samples}, {"seeds", seeds}}}).trees;
    std::vector<Sample> loaded;
    for (size_t i = 0; i < trees.size(); i += 2) loaded.push_back({trees[i], trees.at(i + 1)});
    return loaded;
  }

 private:
  std::shared_ptr<Dataset> dataset_;
  bool collates_;
  Callback get_{[this](const Message& call) {
    const Sample sample = dataset_->get(call.fields.at("index"));
    return Message{{sample.input, sample.target}};
  }};
  std::optional<Object> object_;
};

}  // namespace

std::shared_ptr<Dataset> read_dataset(const Options& options) {
  return std::make_shared<PythonDataset>(
      Object::build("dataset", options, {"collate", "drop_last", "random_split", "shuffle", "transforms"}));
}

std::shared_ptr<Transform> read_transform(const Options& options) {
  return std::make_shared<PythonTransform>(Object::build("transform", options, {}));
}

void add_pipeline(Split& split, const Options& options, const Options& training) {
  std::vector<int64_t> handles;
  bool has_built_in = false;
  for (const auto& transform : split.transforms) {
    const auto* own = dynamic_cast<const PythonTransform*>(transform.get());
    if (own != nullptr && has_built_in) {
      throw UsageError("put its Python transforms before the built-in ones");
    }
    if (own != nullptr) handles.push_back(own->object().handle());
    has_built_in = has_built_in || own == nullptr;
  }
  const bool is_python = dynamic_cast<const PythonDataset*>(split.dataset.get()) != nullptr;
  if (!is_python && handles.empty()) return;

  const Options& collating = is_python && options.has("collate") ? options : training;
  const bool has_collate = is_python && collating.has("collate");
  if (has_built_in && has_collate) {
    throw UsageError("built-in transforms cannot be combined with collate; use torchvision's");
  }
  const Json plan{{"name", options.name()},
                  {"transforms", handles},
                  {"collates", !has_built_in},
                  {"collate_name", collating.name("collate")},
                  {"collate", has_collate ? collating.argument("collate") : "null"},
                  {"as_pillow", !is_python && is_python_type(options.peek("type"))},
                  {"folder", collating.folder().native()}};
  split.pipeline = std::make_shared<PythonPipeline>(split, plan, collating);
}

}  // namespace dtrain::engine::python
