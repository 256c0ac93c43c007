#include <ATen/ops/cat.h>

#include "dtrain/common/files.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/engine/data/image_codec.hpp"
#include "dtrain/engine/data/inputs.hpp"
#include "dtrain/engine/device/autocast.hpp"
#include "dtrain/engine/inference/inference.hpp"
#include "prediction_files.hpp"
#include "trained_model.hpp"

namespace dtrain::engine {
namespace {

namespace fs = std::filesystem;

bool is_tokens(const Options& form) { return to_lower(form.peek("type")) == "tokens"; }

/// The samples of all the inputs, end to end.
class Inputs : public Dataset {
 public:
  /// `form` is the job's data set that says how such files are read.
  Inputs(const std::vector<fs::path>& paths, const Options& form, const Model& model) {
    for (const fs::path& path : paths) {
      const bool array = holds_array(path);
      parts_.push_back({path,
                        array ? open_array_inputs(path, form, is_tokens(form))
                              : open_image_inputs(path, form, channels(form, model)),
                        array, size_});
      size_ += parts_.back().samples->size();
      if (model.takes_tokens()) parts_.back().samples->expect_tokens();
    }
  }

  int64_t size() const override { return size_; }
  Sample get(int64_t index) const override {
    return part_of(index).samples->get(index - part_of(index).first);
  }

  /// With no output yet.
  Prediction prediction(int64_t index) const {
    const Part& part = part_of(index);
    if (part.array) return {part.path, index - part.first, part.path.filename()};
    const fs::path file = part.samples->describe(index - part.first);
    return {file, std::nullopt, file == part.path ? file.filename() : file.lexically_relative(part.path)};
  }

  std::vector<fs::path> files() const {
    std::vector<fs::path> all;
    for (int64_t index = 0; index < size_;
         index += part_of(index).array ? part_of(index).samples->size() : 1) {
      all.push_back(prediction(index).file);
    }
    return all;
  }

 private:
  struct Part {
    fs::path path;
    std::shared_ptr<Dataset> samples;
    bool array;
    int64_t first;
  };

  static bool holds_array(const fs::path& path) {
    if (is_directory(path)) return false;
    const auto head = read_file(path, 16);
    if (!head) throw UsageError("cannot read the input {}: {}", path.native(), error_text());
    return !check_image_format(*head).empty() && !has_image_suffix(path);
  }

  static int channels(const Options& form, const Model& model) {
    const std::string type = to_lower(form.peek("type"));
    if (is_python_type(type)) return 3;
    if (type == "image_folder" || type == "paired_folders") return form.peek("channels") == "1" ? 1 : 3;
    const std::vector<Tensor> parameters = model.parameters();
    const auto filter =
        std::ranges::find(parameters, 4, [](const Tensor& parameter) { return parameter.dim(); });
    const bool grey = filter != parameters.end() ? filter->size(1) == 1 : type == "idx";
    return grey ? 1 : 3;
  }

  const Part& part_of(int64_t index) const {
    return *std::prev(std::ranges::upper_bound(parts_, index, {}, &Part::first));
  }

  std::vector<Part> parts_;
  int64_t size_ = 0;
};

/// As the first loss on the model's own output takes it.
Task read_task(const TrainedModel& trained) {
  Task task;
  for (const Options& options : trained.loss_parent().sections("loss")) {
    const bool is_own = to_lower(options.peek("type")) == "modelloss";
    const auto loss = is_own ? nullptr : losses().make(options);
    options.abandon();
    const bool on_output = !options.has("input") || options.peek("input") == "model";
    if (loss && on_output && task.kind != Task::Kind::kClasses && task.kind != Task::Kind::kBinary) {
      task = loss->task();
    }
  }
  if (task.kind == Task::Kind::kOther && interpreter() != nullptr && trained.labels.class_axis) {
    task.kind = Task::Kind::kClasses;  // A Python loss does not say, and the training has found out.
  }
  if (!task.class_axis) task.class_axis = trained.labels.class_axis;
  return task;
}

/// An autoencoder learns to give back its input as the transforms left it.
bool gives_normalised_images(const TrainedModel& trained, const Split& split) {
  const auto on_inputs = [](const Options& loss) { return loss.peek("target") == "inputs"; };
  const auto changes_values = [](const auto& transform) {
    return !transform->describe_value_change().empty();
  };
  return std::ranges::any_of(trained.loss_parent().sections("loss"), on_inputs) &&
         std::ranges::any_of(split.transforms, changes_values);
}

/// Runs the model on samples of one shape.
class Predictor {
 public:
  Predictor(const TrainedModel& trained, Task task, bool token_sequence)
      : trained_(trained), task_(task), token_sequence_(token_sequence), device_(trained.train.device({})) {
    use_device(device_);
    trained.model->place(device_, trained.train.channels_last, /*with_parameters=*/true);
  }

  const Task& task() const { return task_; }

  /// An output for each of the batch's samples.
  std::vector<Tree> operator()(const Batch& batch) {
    const Tree input = batch.input.transform([&](const Tensor& leaf) {
      const bool interleaved = leaf.dim() == 4 && trained_.train.channels_last;
      return interleaved ? leaf.to(device_).contiguous(at::MemoryFormat::ChannelsLast) : leaf.to(device_);
    });
    const Tree output = run(input).transform([](const Tensor& leaf) {
      return leaf.to(at::kCPU, leaf.is_floating_point() ? at::kFloat : leaf.scalar_type());
    });
    if (output.is_list() && std::ssize(output.list()) == batch.samples) return output.list();
    if (task_.kind == Task::Kind::kClasses) {
      task_.class_axis =
          settle_class_axis(trained_.loss_parent().where("loss"), task_.class_axis, output.tensor(),
                            {.targets = {input}, .input = input, .token_sequence = token_sequence_});
    }
    std::vector<Tree> outputs;
    outputs.reserve(batch.samples);
    for (int64_t sample = 0; sample < batch.samples; ++sample) {
      outputs.push_back(output.transform([&](const Tensor& leaf) { return leaf[sample]; }));
    }
    return outputs;
  }

 private:
  Tree run(const Tree& input) const {
    const at::NoGradGuard no_grad;
    const Autocast autocast(device_.type(), trained_.train.precision);
    return (*trained_.model)(input).main_part();
  }

  const TrainedModel& trained_;
  Task task_;
  bool token_sequence_;
  at::Device device_;
};

/// Joins neighbours of one shape.
std::vector<Batch> join_alike(const std::vector<Batch>& batches) {
  const auto alike = [](const Batch& first, const Batch& second) {
    return first.input.is_tensor() && first.input.describe() == second.input.describe();
  };
  std::vector<Batch> joined;
  for (const auto run : batches | std::views::chunk_by(alike)) {
    std::vector<Tensor> inputs;
    int64_t samples = 0;
    for (const Batch& batch : run) {
      if (batch.input.is_tensor()) inputs.push_back(batch.input.tensor());
      samples += batch.samples;
    }
    joined.push_back({inputs.empty() ? run.front().input : at::cat(inputs), {}, samples});
  }
  return joined;
}

using Naming = std::function<Prediction(int64_t sample)>;

/// Returns false if nobody reads any more. The batch has the samples from `first` on.
bool predict_batch(const Batch& batch, int64_t first, const Naming& name, Predictor& predictor,
                   PredictionWriter& writer) {
  const auto misfit = [&](std::string_view reason) {
    return UsageError("cannot predict from {}: {}", name(first).file.native(), reason);
  };
  std::vector<Tree> outputs;
  try {
    outputs = predictor(batch);
  } catch (const c10::Error& error) {
    throw misfit(error.what_without_backtrace());
  } catch (const Error& error) {
    throw misfit(error.what());
  }
  for (const Tree& output : outputs) {
    Prediction prediction = name(first++);
    if (std::ranges::any_of(output.leaves(),
                            [](const Tensor& leaf) { return leaf.isnan().any().item<bool>(); })) {
      throw UsageError("the model's output for {}{} is not a number. Check it and the weights for NaNs",
                       prediction.file.native(), prediction.row ? fmt::format("[{}]", *prediction.row) : "");
    }
    prediction.output = output;
    prediction.task = predictor.task();
    if (!writer.write(prediction)) return false;
  }
  return true;
}

void predict_all(const Split& split, const Loader::Settings& loading, const Naming& name, Predictor predictor,
                 PredictionWriter& writer) {
  if (split.pipeline) split.pipeline->start(loading.threads);
  Loader loader(split, loading, loading.batching.steps());
  int64_t done = 0;
  for (int64_t step = 0; step < loading.batching.steps(); ++step) {
    for (const Batch& batch : join_alike(loader.batches(step))) {
      if (!predict_batch(batch, done, name, predictor, writer)) return writer.finish();
      done += batch.samples;
    }
  }
  writer.finish();
}

/// Only a Python data set itself knows how to read its kind of input.
void predict_own_data(const TrainedModel& trained, const Task& task, const fs::path& output) {
  const Options options = trained.root.section("data");
  const bool tests = options.has("test");
  if (interpreter() == nullptr || (!tests && !options.has("eval"))) {
    throw UsageError(
        "there is nothing to predict from; after the job file, name images, folders or .npy arrays");
  }
  const Data data = trained.read_data({.train = false, .eval = !tests, .test = tests});
  trained.file->check();
  const Split& split = tests ? *data.test : *data.eval;
  Loader::Settings loading = trained.train.loading(data, split.size, {}, at::kCPU);
  loading.batching.global_batch = loading.batching.micro_batch;
  const auto writer = PredictionWriter::open(output, split.size, data.classes,
                                             {trained.weights.parent_path() / "metrics.jsonl"});
  const auto name = [&](int64_t sample) {
    const int64_t index = split.index(sample);
    return Prediction{tests ? "data.test" : "data.eval", index, std::to_string(index)};
  };
  predict_all(split, loading, name, {trained, task, split.dataset->is_token_sequence()}, *writer);
}

}  // namespace

std::set<std::string> predict(const JobSource& source, const fs::path& weights,
                              const std::vector<fs::path>& paths, const fs::path& output) {
  const TrainedModel trained(source, weights);
  const Task task = read_task(trained);
  if (paths.empty()) {
    predict_own_data(trained, task, output);
    return trained.file->notes();
  }
  const Data data = trained.read_data({.train = false, .eval = false, .test = false});
  trained.file->check();

  // New inputs are read and transformed as test data would be.
  const Options options = trained.root.section("data");
  const char* without_test = data.eval ? "eval" : "train";
  const std::string part = data.test ? "test" : without_test;
  const Options form = Data::section(options, Data::section(options, part).has("type") ? part : "train");
  const auto inputs = std::make_shared<Inputs>(paths, form, *trained.model);
  trained.file->check();
  Split split{.dataset = inputs,
              .size = inputs->size(),
              .transforms = data.test.value_or(data.eval.value_or(data.train)).transforms,
              .augments = false,
              .channels_last = trained.train.channels_last};

  if (is_python_type(form.peek("type")) && split.transforms.empty() && !inputs->prediction(0).row) {
    throw UsageError(
        "cannot tell how {} prepares an image. Move its transforms to the key transforms, or name no input "
        "and "
        "give the images as data.test",
        form.where());
  }
  if (interpreter() != nullptr) interpreter()->add_pipeline(split, form, form);

  // Samples are loaded one by one, since images may differ in size.
  Loader::Settings loading = trained.train.loading(data, split.size, {}, at::kCPU);
  loading.batching = {.samples = split.size, .global_batch = loading.batching.micro_batch};
  if (PredictionWriter::is_folder(output) && gives_normalised_images(trained, split)) {
    throw UsageError("the model gives normalised values, which a PNG cannot hold; end --output in .npy");
  }
  std::vector<fs::path> kept = output.empty() ? paths : inputs->files();
  kept.push_back(trained.weights.parent_path() / "metrics.jsonl");
  const auto writer = PredictionWriter::open(output, split.size, data.classes, kept);
  predict_all(
      split, loading, [&](int64_t sample) { return inputs->prediction(sample); },
      {trained, task, is_tokens(form)}, *writer);
  return trained.file->notes();
}

}  // namespace dtrain::engine
