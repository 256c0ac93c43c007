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
    const auto loss = losses().make(options);
    options.abandon();
    const bool on_output = !options.has("input") || options.peek("input") == "model";
    if (loss && on_output && task.kind != Task::Kind::kClasses && task.kind != Task::Kind::kBinary) {
      task = loss->task();
    }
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
    place_model(*trained.model, device_, trained.train.channels_last);
  }

  const Task& task() const { return task_; }

  Tensor operator()(const std::vector<Tensor>& samples) {
    Tensor input = at::cat(samples).to(device_);
    if (input.dim() == 4 && trained_.train.channels_last) {
      input = input.contiguous(at::MemoryFormat::ChannelsLast);
    }
    Tensor output = run(input).to(at::kCPU, at::kFloat);
    if (task_.kind == Task::Kind::kClasses) {
      task_.class_axis =
          settle_class_axis(trained_.loss_parent().where("loss"), task_.class_axis, output,
                            {.targets = {input}, .input = input, .token_sequence = token_sequence_});
    }
    return output;
  }

 private:
  Tensor run(const Tensor& input) const {
    const at::NoGradGuard no_grad;
    const Autocast autocast(device_.type(), trained_.train.precision);
    return (*trained_.model)(input).tensor();
  }

  const TrainedModel& trained_;
  Task task_;
  bool token_sequence_;
  at::Device device_;
};

/// Returns false if nobody reads any more. The samples are the inputs' from `first` on.
bool predict_samples(const std::vector<Batch>& samples, int64_t first, const Inputs& inputs,
                     Predictor& predictor, PredictionWriter& writer) {
  for (size_t begin = 0, end = 0; begin < samples.size(); begin = end) {
    std::vector<Tensor> alike;
    for (; end < samples.size() && samples[end].input.describe() == samples[begin].input.describe(); ++end) {
      alike.push_back(samples[end].input.tensor());
    }
    const auto misfit = [&](std::string_view reason) {
      return UsageError("cannot predict from {}: {}", inputs.prediction(first).file.native(), reason);
    };
    Tensor outputs;
    try {
      outputs = predictor(alike);
    } catch (const c10::Error& error) {
      throw misfit(error.what_without_backtrace());
    } catch (const Error& error) {
      throw misfit(error.what());
    }
    for (const Tensor& output : outputs.unbind()) {
      Prediction prediction = inputs.prediction(first++);
      if (output.isnan().any().item<bool>()) {
        throw UsageError("the model's output for {}{} is not a number. Check it and the weights for NaNs",
                         prediction.file.native(),
                         prediction.row ? fmt::format("[{}]", *prediction.row) : "");
      }
      prediction.output = output;
      prediction.task = predictor.task();
      if (!writer.write(prediction)) return false;
    }
  }
  return true;
}

}  // namespace

std::set<std::string> predict(const JobSource& source, const fs::path& weights,
                              const std::vector<fs::path>& paths, const fs::path& output) {
  const TrainedModel trained(source, weights);
  const Data data = trained.read_data({.train = false, .eval = false, .test = false});
  const Task task = read_task(trained);
  trained.file->check();

  // New inputs are read and transformed as test data would be.
  const Options options = trained.root.section("data");
  const char* without_test = data.eval ? "eval" : "train";
  const std::string part = data.test ? "test" : without_test;
  const Options form = Data::section(options, Data::section(options, part).has("type") ? part : "train");
  const auto inputs = std::make_shared<Inputs>(paths, form, *trained.model);
  trained.file->check();
  const Split split{.dataset = inputs,
                    .size = inputs->size(),
                    .transforms = data.test.value_or(data.eval.value_or(data.train)).transforms,
                    .augments = false,
                    .channels_last = trained.train.channels_last};

  // Samples are loaded one by one, since images may differ in size.
  Loader::Settings loading = trained.train.loading(data, split.size, {}, at::kCPU);
  loading.batching = {.samples = split.size, .global_batch = loading.batching.micro_batch};
  Loader loader(split, loading, loading.batching.steps());
  Predictor predictor(trained, task, is_tokens(form));
  if (PredictionWriter::is_folder(output) && gives_normalised_images(trained, split)) {
    throw UsageError("the model gives normalised values, which a PNG cannot hold; end --output in .npy");
  }
  std::vector<fs::path> kept = output.empty() ? paths : inputs->files();
  kept.push_back(trained.weights.parent_path() / "metrics.jsonl");
  const auto writer = PredictionWriter::open(output, split.size, data.classes, kept);
  for (int64_t step = 0; step < loading.batching.steps(); ++step) {
    if (!predict_samples(loader.batches(step), loading.batching.batch(step).begin, *inputs, predictor,
                         *writer)) {
      break;
    }
  }
  writer->finish();
  return trained.file->notes();
}

}  // namespace dtrain::engine
