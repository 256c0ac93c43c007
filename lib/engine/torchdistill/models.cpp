#include <filesystem>
#include <regex>

#include <fmt/ranges.h>

#include "dtrain/common/text.hpp"
#include "sections.hpp"

namespace dtrain::engine::torchdistill {
namespace {

constexpr size_t kLongestModuleName = 200;

bool matches(const std::string& text, const char* pattern) {
  return text.size() <= kLongestModuleName && std::regex_match(text, std::regex(pattern));
}

}  // namespace

Network::Network(const Entry& entry, bool is_teacher)
    : entry_(entry), component_(entry), is_teacher_(is_teacher) {
  choose_family();
  if (resnet_depth_ == 0) return;
  const bool is_plain =
      component_.arguments.has_only({"num_classes", "pretrained", "weights", "progress", "depth"});
  if (!is_plain) resnet_depth_ = 0;
}

void Network::choose_family() {
  const std::string& name = component_.name;
  const std::string theirs = "torchdistill.models.classification.";
  const int depth = parse_number<int>(name.substr(std::min<size_t>(name.size(), 6))).value_or(0);
  if (matches(name, "resnet(20|32|44|56|110|1202)?")) {
    python_type_ = theirs + "resnet." + name;
    modules_ = {"conv1", "bn1", "relu", "layer1", "layer2", "layer3", "avgpool", "fc"};
    resnet_depth_ = depth;
  } else if (matches(name, "resnet(18|34|50|101|152)")) {
    python_type_ = "torchvision.models." + name;
    modules_ = {"conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3", "layer4", "avgpool", "fc"};
    resnet_depth_ = depth;
  } else if (matches(name, "wide_resnet(40_4|28_10|16_8)?")) {
    python_type_ = theirs + "wide_resnet." + name;
    modules_ = {"conv1", "layer1", "layer2", "layer3", "bn1", "relu", "avgpool", "fc"};
  } else if (matches(name, "densenet(_bc_k\\d+_depth\\d+)?")) {
    python_type_ = theirs + "densenet." + name;
    modules_ = {"features", "classifier"};
  } else if (matches(name,
                     "(alexnet|convnext|densenet|efficientnet|googlenet|inception|maxvit|mnasnet|mobilenet|"
                     "regnet|resnext|shufflenet|squeezenet|swin|vgg|vit|wide_resnet)\\w*")) {
    python_type_ = "torchvision.models." + name;
  } else {
    python_type_ = name;
    entry_.gap(
        fmt::format("the model {:?} is not torchvision's or torchdistill's. Write its dotted type", name));
  }
}

std::string Network::module(const Entry& path) {
  std::string name = path.text();
  if (!modules_.empty() && !std::ranges::contains(modules_, name.substr(0, name.find('.')))) {
    path.refuse(
        fmt::format("{} has no module {:?}. It has {}", component_.name, name, fmt::join(modules_, ", ")));
  }
  // Elsewhere, an in-place ReLU may change a value after its hook.
  if (!matches(name, R"(conv1|bn1|relu|maxpool|avgpool|fc|layer\d(\.\d+)?)") ||
      (name == "bn1" && path.key() == "output")) {
    resnet_depth_ = 0;
  }
  return name;
}

bool Network::begins_with(const std::vector<std::string>& modules) const {
  return modules.size() < modules_.size() && std::ranges::starts_with(modules_, modules);
}

bool Network::has_nothing_but(const std::vector<std::string>& modules) const {
  return !modules_.empty() && std::ranges::all_of(modules_, [&](const std::string& name) {
    return name == "relu" || name.ends_with("pool") || std::ranges::contains(modules, name);
  });
}

/// Asked for weights that it has not published, torchdistill only warns.
bool Network::has_published_weights() const {
  if (!python_type_.starts_with("torchdistill.")) return true;
  const double classes = component_.arguments["num_classes"].number(10);
  return (classes == 10 && matches(component_.name, "resnet(20|32|44|56|110)?")) ||
         ((classes == 10 || classes == 100) &&
          matches(component_.name, "wide_resnet.*|densenet(_bc_k12_depth100)?"));
}

Json Network::section() const {
  const Entry& given = component_.arguments;
  const Entry checkpoint = entry_.either({"src_ckpt", "ckpt"});
  std::error_code unseen;
  const bool has_file = checkpoint && std::filesystem::is_regular_file(checkpoint.path(), unseen);
  const bool downloads =
      !has_file && (given["pretrained"].flag(false) || given["weights"]) && has_published_weights();
  if (checkpoint.text().contains("://")) {
    checkpoint.gap("dtrain downloads nothing. Fetch it, and name the file as the model's weights");
  } else if (is_teacher_ && !has_file && !downloads) {
    checkpoint.refuse(fmt::format("the teacher would have random weights, since {}. Name its checkpoint",
                                  checkpoint ? checkpoint.path() + " is no file" : "it has none"));
  } else if (checkpoint && !has_file) {
    checkpoint.note(downloads
                        ? "there is no such file, so the published weights are downloaded"
                        : "there is no such file to start from. The weights go to the job's output folder");
  }
  if (is_teacher_ && entry_["key"]) {
    entry_["mode"].note(
        "the teacher is in evaluation mode. Since 1.0, torchdistill leaves it in training mode");
  }

  Json section{{"type", python_type_}};
  section.update(given.arguments());
  if (!downloads) section.erase("weights");
  if (!downloads && section.contains("pretrained")) section["pretrained"] = false;
  if (resnet_depth_ > 0 && !downloads) {
    const double classes = given["num_classes"].number(python_type_.starts_with("torchvision.") ? 1000 : 10);
    section = {{"type", "ResNet"}, {"depth", resnet_depth_}, {"num_classes", static_cast<int64_t>(classes)}};
  }
  if (has_file) section["weights"] = checkpoint.path();
  return section;
}

}  // namespace dtrain::engine::torchdistill
