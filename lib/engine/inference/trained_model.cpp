#include "trained_model.hpp"

#include "dtrain/common/text.hpp"
#include "dtrain/engine/checkpoint/checkpoints.hpp"
#include "dtrain/engine/config/patterns.hpp"
#include "dtrain/engine/train/agreement.hpp"

namespace dtrain::engine {
namespace {

namespace fs = std::filesystem;

fs::path find_weights(const JobSource& source, const Options& root, const fs::path& given) {
  if (given.has_parent_path() || exists(given)) return given;
  // The default output is named by the whole job, data included.
  const fs::path output = root.has("output") ? root.path("output") : Job::load(source).output;
  fs::path weights = output / (given.empty() ? "model.safetensors" : given);
  if (exists(weights)) return weights;
  if (!given.empty()) return given;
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

TrainedModel::TrainedModel(const JobSource& source, const fs::path& given)
    : file(std::make_shared<JobFile>(source)),
      root(file->root()),
      weights(find_weights(source, root, given)),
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
  compare_models(/*chosen=*/!given.empty());
  if (interpreter() != nullptr) note_edited_sources();
  if (given.empty()) note_later_checkpoint(stored);
}

fs::path TrainedModel::output_folder() const {
  const fs::path folder = weights.parent_path();
  return folder.filename() == "checkpoints" ? folder.parent_path() : folder;
}

/// Layers without weights, such as activations, can differ although the weights fit.
void TrainedModel::compare_models(bool chosen) const {
  const std::string changes =
      differences_from_output(output_folder(), Identity(file->settings()), [](const std::string& key) {
        return covers("model", key) &&
               !any_covers({"model.weights", "model.skip_weights", "model.frozen"}, key);
      });
  if (changes.empty()) return;
  const std::string remark =
      fmt::format("is not the one that {} was trained as: {}", weights.native(), changes);
  if (!chosen) {
    throw UsageError("the model {}. Give the overrides that trained it, or name the file with --weights",
                     remark);
  }
  root.note("model", remark);
}

/// It may be a new function that the model never calls, so it is no reason to refuse.
void TrainedModel::note_edited_sources() const {
  const Settings loaded = interpreter()->sources();
  const std::string changes = differences_from_output(
      output_folder(), Identity(loaded), [&](const std::string& key) { return loaded.contains(key); });
  if (changes.empty()) return;
  root.note("model", fmt::format("may not be the one that {} was trained as: {}", weights.native(), changes));
}

/// A finished job may have been given more steps since.
void TrainedModel::note_later_checkpoint(const Weights& final) const {
  const fs::path newest = newest_checkpoint(output_folder());
  if (newest.empty() || last_write_time(newest) <= last_write_time(weights)) return;
  if (checksum_of(final.tensors) == checksum_of(Weights::read(newest).tensors)) return;
  root.note(
      "output",
      fmt::format("has been trained further since {} was written. For the latest weights, give --weights {}",
                  weights.native(), newest.native()));
}

void TrainedModel::confirm_held_out(const Data& data) const {
  const std::string changes =
      differences_from_output(output_folder(), identify(*file, {}, data), [](const std::string& key) {
        return any_covers({"seed", "data.eval.split", "data.train"}, key) &&
               !any_covers({"data.train.transforms", "data.train.shuffle", "data.train.drop_last"}, key);
      });
  if (changes.empty()) return;
  throw UsageError(
      "data.eval would hold samples that {} was trained on, since {}. Give the settings and data that "
      "trained it, or a data.test",
      weights.native(), changes);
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
  if (model && data.classes.empty()) data.classes = model->classes();
  if (model && model->takes_tokens()) data.expect_tokens();
  return data;
}

Options TrainedModel::loss_parent() const {
  const std::vector<Options> stages = root.sections("stages");
  for (const Options& stage : stages) stage.abandon();
  return !stages.empty() && stages.back().has("loss") ? stages.back() : root;
}

}  // namespace dtrain::engine
