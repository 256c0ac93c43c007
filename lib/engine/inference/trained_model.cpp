#include "trained_model.hpp"

#include "dtrain/common/text.hpp"

namespace dtrain::engine {
namespace {

namespace fs = std::filesystem;

fs::path final_weights(const JobSource& source, const Options& root) {
  // The default output is named by the whole job, data included.
  const fs::path output = root.has("output") ? root.path("output") : Job::load(source).output;
  fs::path weights = output / "model.safetensors";
  if (exists(weights)) return weights;
  throw UsageError(
      "there is no {}: {}. Train it with dtrain launch, or name other weights or a checkpoint with --weights",
      weights.native(),
      exists(output) ? "the job has not finished"
                     : "this job, with these settings and data, has not been trained here");
}

void pass_over(const Options& options, std::initializer_list<const char*> keys) {
  for (const char* key : keys) options.has(key);
}

}  // namespace

TrainedModel::TrainedModel(const JobSource& source, fs::path given)
    : file(std::make_shared<JobFile>(source)),
      root(file->root()),
      weights(given.empty() ? final_weights(source, root) : std::move(given)),
      seed(root.integer("seed", 0, {})),
      train(TrainOptions::read(root.section("train"))),
      parallel(ParallelOptions::read(root.section("parallel"), train.on_gpu)),
      model(build_model(root.section("model"), seed)) {
  pass_over(root, {"checkpoint", "loss", "optimizer", "output", "scheduler", "teacher"});
  pass_over(root.section("train"), {"epochs", "steps"});
  pass_over(root.section("model"), {"frozen", "skip_weights", "weights"});
  const Weights stored = Weights::read(weights);
  labels = stored.labels;
  if (!model) return;
  try {
    load_state_dict(*model, stored.tensors, "");
  } catch (const UsageError& error) {
    throw UsageError("{}: {}", weights.native(), error.what());
  }
  model->eval();
}

Data TrainedModel::read_data(Data::Parts parts) const {
  const Options options = root.section("data");
  if (const Options training = Data::section(options, "train");
      labels.classes.empty() && to_lower(training.peek("type")) == "image_folder") {
    // Scores would be wrong with classes that were numbered otherwise. Predictions only lack their names.
    parts.train = parts.eval || parts.test || is_directory(training.path("root"));
  }
  Data data = Data::read(options, seed, train.channels_last, parts);
  if (data.classes.empty() && !labels.classes.empty()) data.use_classes(options, labels.classes);
  if (!labels.classes.empty() && data.train.size > 0 && !options.has("classes") &&
      data.classes != labels.classes) {
    options.refuse("train",
                   fmt::format("its classes are not those that {} was trained on", weights.native()));
  }
  if (model && model->takes_tokens()) data.expect_tokens();
  return data;
}

Options TrainedModel::loss_parent() const {
  const std::vector<Options> stages = root.sections("stages");
  for (const Options& stage : stages) stage.abandon();
  return !stages.empty() && stages.back().has("loss") ? stages.back() : root;
}

}  // namespace dtrain::engine
