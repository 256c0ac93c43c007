#include <filesystem>

#include "dtrain/common/text.hpp"
#include "sections.hpp"

namespace dtrain::engine::torchdistill {
namespace {

/// A data set as either form defines it.
struct Definition {
  std::string type;
  Entry arguments;
  Entry transforms;
  Json split;  ///< The job's `random_split`, or null.
};

std::string last_name(const std::string& dotted) { return dotted.substr(dotted.rfind('.') + 1); }

Entry transforms_in(const Entry& holder) {
  return holder.either({"transform", "transform_params", "transform_configs"});
}

/// Makes it one part of a random split. `parts` may give each its own transforms.
void take_part(Definition& definition, const Entry& split, const std::vector<Entry>& parts, size_t part) {
  definition.split = {{"lengths", split["lengths"] ? split["lengths"].value() : Json{9, 1}},
                      {"seed", static_cast<int64_t>(split["generator_seed"].number(0))},
                      {"part", part}};
  if (!split["generator_seed"]) split["generator_seed"].note("without one, the split has the seed 0");
  for (size_t index = 0; index < parts.size(); ++index) {
    parts[index]["dataset_id"].skip();
    const Entry own = transforms_in(parts[index]);
    if (index == part && own) std::exchange(definition.transforms, own).skip();
    if (index != part) own.skip();
  }
}

Definition from_call(const Entry& entry) {
  if (entry.tag() == "!access_by_index_or_key" && entry["data"].imported_name().ends_with(".split_dataset")) {
    const Entry split = Component(entry["data"]).arguments;
    Definition definition = from_call(split["dataset"]);
    split["dataset_id"].skip();
    if (!definition.split.is_null()) entry.gap("dtrain splits a data set only once");
    take_part(definition, split, split["sub_splits_configs"].children(),
              static_cast<size_t>(std::clamp(entry["index_or_key"].number(0), 0.0, 1e6)));
    return definition;
  }
  const Component call(entry);
  return {call.name, call.arguments, transforms_in(call.arguments)};
}

/// Every data set by its id.
std::map<std::string, std::function<Definition()>> catalogue(const Entry& datasets) {
  std::map<std::string, std::function<Definition()>> all;
  for (const Entry& entry : datasets.children()) {
    if (!entry.tag().empty()) {
      all[entry.key()] = [entry] { return from_call(entry); };
      continue;
    }
    const std::string type = "torchvision.datasets." + entry.either({"type", "key"}).text();
    for (const Entry& split : entry["splits"].children()) {
      const Entry arguments = split.either({"params", "kwargs"});
      const auto whole = [=] { return Definition{type, arguments, transforms_in(arguments)}; };
      all[split["dataset_id"].text()] = whole;
      const std::vector<Entry> parts = split["random_split"]["sub_splits"].children();
      for (size_t part = 0; part < parts.size(); ++part) {
        all[parts[part]["dataset_id"].text()] = [=] {
          Definition definition = whole();
          take_part(definition, split["random_split"], parts, part);
          return definition;
        };
      }
    }
  }
  return all;
}

std::vector<Component> steps_of(const Entry& transforms) {
  std::vector<Entry> items = transforms.tag().empty() ? transforms.children() : std::vector{transforms};
  if (last_name(transforms.imported_name()) == "Compose") {
    const Entry init = transforms["init"];
    items = (init["args"] ? init["args"].children().front() : init["kwargs"]["transforms"]).children();
  }
  std::ranges::stable_sort(items, {}, &Entry::key);  // The old form's maps go by their keys.
  std::vector<Component> steps(items.begin(), items.end());
  for (Component& step : steps) {
    if (!step.name.contains('.')) step.name.insert(0, "torchvision.transforms.");
  }
  return steps;
}

bool is_built_in(const Component& step) {
  const Entry& given = step.arguments;
  const std::string name = step.name.starts_with("torchvision.") ? last_name(step.name) : "";
  const bool is_bilinear = !given["interpolation"] || given["interpolation"].value() == 2;
  return (name == "ToTensor" && given.has_only({})) ||
         (name == "Normalize" && given.has_only({"mean", "std", "inplace"})) ||
         (name == "RandomHorizontalFlip" && given.has_only({"p"})) ||
         (name == "CenterCrop" && given.has_only({"size"})) ||
         (name == "RandomCrop" && given.has_only({"size", "padding"}) &&
          !given["padding"].value().is_array()) ||
         (name == "Resize" && is_bilinear && given.has_only({"size", "interpolation"})) ||
         (name == "RandomResizedCrop" && is_bilinear &&
          given.has_only({"size", "scale", "ratio", "interpolation"}));
}

/// Built-in ones come after Python's, so it is all or none.
Json read_transforms(const Entry& transforms, bool has_built_in_data) {
  const std::vector<Component> steps = steps_of(transforms);
  const bool built_in = has_built_in_data && std::ranges::all_of(steps, is_built_in);
  Json list = Json::array();
  if (has_built_in_data && !built_in) list.push_back({{"type", "torchvision.transforms.ToPILImage"}});
  for (const Component& step : steps) {
    if (built_in && last_name(step.name) == "ToTensor") continue;
    Json& section = list.emplace_back(Json{{"type", built_in ? last_name(step.name) : step.name}});
    const Json arguments = step.arguments.arguments();
    for (const auto& [key, value] : arguments.items()) {
      if (!built_in || (!value.is_null() && key != "inplace" && key != "interpolation")) section[key] = value;
    }
  }
  return list;
}

/// The built-in reader of the files as torchvision lays them out; null if there is none.
Json built_in_reader(const Definition& definition) {
  const Entry& given = definition.arguments;
  if (!definition.type.starts_with("torchvision.datasets.") ||
      !given.has_only({"root", "train", "download", "transform", "transform_params", "transform_configs"})) {
    return nullptr;
  }
  const std::string name = last_name(definition.type);
  const std::filesystem::path root = given["root"].path();
  const bool is_training = given["train"].flag(true);
  if (name == "ImageFolder") return {{"type", "image_folder"}, {"root", root}};
  if (name == "CIFAR100") {
    const auto file = root / "cifar-100-python" / (is_training ? "train" : "test");
    return {{"type", "cifar"}, {"files", Json::array({file})}, {"labels", "fine"}};
  }
  if (name == "CIFAR10") {
    Json files = Json::array();
    for (int batch = 1; batch <= (is_training ? 5 : 1); ++batch) {
      files.push_back(root / "cifar-10-batches-py" /
                      (is_training ? fmt::format("data_batch_{}", batch) : "test_batch"));
    }
    return {{"type", "cifar"}, {"files", files}};
  }
  if (name != "MNIST" && name != "FashionMNIST" && name != "KMNIST") return nullptr;
  const std::string start = root / name / "raw" / (is_training ? "train" : "t10k");
  return {
      {"type", "idx"}, {"images", start + "-images-idx3-ubyte"}, {"labels", start + "-labels-idx1-ubyte"}};
}

}  // namespace

Json read_data_set(const Entry& datasets, const Entry& loader) {
  const auto all = catalogue(datasets);
  const Entry id = loader["dataset_id"];
  if (!all.contains(id.text())) {
    datasets ? id.refuse(fmt::format("there is no data set {:?} under datasets", id.text()))
             : id.gap("name its data set");
    return Json::object();
  }
  const Definition definition = all.at(id.text())();
  const Entry& given = definition.arguments;
  Json section = built_in_reader(definition);
  const bool built_in = !section.is_null();
  if (!built_in) {
    section = {{"type", definition.type}};
    section.update(given.arguments({"transform", "transform_params", "transform_configs"}));
    if (given["root"]) section["root"] = given["root"].path();
  } else if (std::error_code unseen;
             given["download"].flag(false) && !std::filesystem::exists(given["root"].path(), unseen)) {
    given["download"].note(
        fmt::format("dtrain downloads nothing. In Python, call {}({:?}, download=True) once", definition.type,
                    given["root"].path()));
  }
  if (!definition.split.is_null()) section["random_split"] = definition.split;
  if (definition.transforms) section["transforms"] = read_transforms(definition.transforms, built_in);
  return section;
}

void note_unused_data_sets(const Entry& datasets, const std::set<std::string>& used) {
  const auto is_used = [&](const Entry& holder) { return used.contains(holder["dataset_id"].text()); };
  for (const Entry& entry : datasets.children()) {
    if (entry.imported_name().ends_with(".split_dataset")) {
      entry.skip();  // Its parts are data sets of their own.
    } else if (!entry.tag().empty() && !used.contains(entry.key())) {
      entry.note("no loader takes this data set");
    }
    for (const Entry& split : entry["splits"].children()) {
      if (!is_used(split) && std::ranges::none_of(split["random_split"]["sub_splits"].children(), is_used)) {
        split.note("no loader takes this data set");
      }
    }
  }
}

}  // namespace dtrain::engine::torchdistill
