#include "dtrain/engine/train/weights.hpp"

#include "dtrain/common/json.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/engine/checkpoint/checkpoints.hpp"
#include "dtrain/engine/checkpoint/shards.hpp"
#include "dtrain/engine/checkpoint/torch_file.hpp"
#include "dtrain/engine/core/foreign_files.hpp"
#include "dtrain/engine/device/device.hpp"
#include "dtrain/engine/train/agreement.hpp"

namespace dtrain::engine {
namespace {

constexpr const char* kClassesKey = "classes";
constexpr const char* kClassAxisKey = "class_axis";

TensorFile parse(const std::filesystem::path& path, const Bytes& bytes) try {
  if (is_torch_file(bytes.view)) return parse_torch_file(bytes);
  TensorFile file = TensorFile::parse(bytes);
  if (file.metadata.contains(kCheckpointFormatKey) && !seal_is_intact(bytes.view)) {
    throw Error("it is damaged: its checksum does not match");
  }
  return file;
} catch (const Error& error) {
  if (!is_torch_file(bytes.view)) {
    refuse_foreign_file(path, bytes.view, "dtrain reads safetensors, and what torch.save writes");
  }
  throw UsageError("cannot load {}: {}", path.native(), error.what());
}

}  // namespace

// Other programs write metadata too, so a value of another form is theirs, and is passed over.
OutputLabels OutputLabels::in(const TensorFile& file) {
  const auto value = [&](const char* key) {
    return file.metadata.contains(key) ? file.metadata.at(key) : "";
  };
  OutputLabels labels{.class_axis = parse_number<int64_t>(value(kClassAxisKey))};
  const auto names = parse_json(value(kClassesKey), /*allow_exceptions=*/false);
  if (names.is_array() && std::ranges::all_of(names, &nlohmann::json::is_string)) {
    names.get_to(labels.classes);
  }
  return labels;
}

void OutputLabels::add_to(TensorFile& file) const {
  if (!classes.empty()) file.metadata[kClassesKey] = dump_json(nlohmann::json(classes));
  if (class_axis) file.metadata[kClassAxisKey] = std::to_string(*class_axis);
}

Weights Weights::read(const std::filesystem::path& path) {
  Weights weights{.bytes = map_file(path)};
  TensorFile file = parse(path, weights.bytes);
  if (const auto shards = Shards::named_in(file); shards && !shards->are_intact(path.parent_path())) {
    throw UsageError("cannot load {}: a file of {} beside it is missing or damaged", path.native(),
                     shards->folder);
  }
  open_shards(file, path.parent_path());
  join_pieces(file, kModelPrefix);
  const std::string_view prefix = file.metadata.contains(kCheckpointFormatKey) ? kModelPrefix : "";
  for (const auto& [name, tensor] : file.tensors) {
    if (name.starts_with(prefix)) weights.tensors[name.substr(prefix.size())] = tensor;
  }
  weights.labels = OutputLabels::in(file);
  return weights;
}

std::shared_ptr<Model> build_model(const Options& options, int64_t seed) {
  seed_device(at::kCPU, seed);
  const size_t mistakes = options.mistakes();
  std::shared_ptr<Model> model = models().make(options);
  return options.mistakes() > mistakes ? nullptr : model;
}

bool has_weights(const Options& options) {
  if (!is_python_type(options.peek("type"))) return options.has("weights");
  constexpr std::array kEndings{".safetensors", ".pt", ".pth", ".ckpt", ".bin"};
  return std::ranges::any_of(kEndings, [file = to_lower(options.peek("weights"))](const char* ending) {
    return file.ends_with(ending);
  });
}

std::string load_teacher(const Options& options, const std::shared_ptr<Model>& teacher) {
  if (teacher) teacher->eval();
  if (has_weights(options) || !is_python_type(options.peek("type"))) return load_weights(options, teacher);
  return teacher ? fmt::format("{:016x}", static_cast<uint64_t>(checksum_of(state_dict(*teacher)))) : "";
}

std::string load_weights(const Options& options, const std::shared_ptr<Model>& model) try {
  options.has("skip_weights");
  const auto path = options.path("weights");
  if (path.empty()) return "";
  const Weights weights = Weights::read(path);
  if (!model) return "";
  NamedTensors either = state_dict(*model);
  either.insert(weights.tensors.begin(), weights.tensors.end());
  std::vector<std::string> names;
  for (const auto& entry : either) names.push_back(entry.first);
  load_state_dict(*model, weights.tensors, "", read_patterns(options, "skip_weights", names));
  return checksum(weights.bytes.view);
} catch (const UsageError& error) {
  options.refuse("weights", error.what());
  return "";
}

}  // namespace dtrain::engine
