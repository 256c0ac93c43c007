#include <ranges>

#include <fmt/ranges.h>

#include "dtrain/common/text.hpp"
#include "sections.hpp"

namespace dtrain::engine::torchdistill {
namespace {

/// The types that are built in, each with the keys that it takes.
using Kinds = std::map<std::string, std::set<std::string>>;

const Kinds& optimizers() {
  static const Kinds kKinds{{"SGD", {"lr", "momentum", "dampening", "weight_decay", "nesterov"}},
                            {"Adam", {"lr", "betas", "eps", "weight_decay", "amsgrad"}},
                            {"AdamW", {"lr", "betas", "eps", "weight_decay", "amsgrad"}}};
  return kKinds;
}

const Kinds& schedulers() {
  static const Kinds kKinds{
      {"MultiStepLR", {"milestones", "gamma"}},
      {"StepLR", {"step_size", "gamma"}},
      {"ExponentialLR", {"gamma"}},
      {"CosineAnnealingLR", {"T_max", "eta_min"}},
      {"LinearLR", {"start_factor", "end_factor", "total_iters"}},
      {"OneCycleLR",
       {"max_lr", "total_steps", "pct_start", "anneal_strategy", "div_factor", "final_div_factor",
        "three_phase", "cycle_momentum", "base_momentum", "max_momentum"}}};
  return kKinds;
}

/// Its other keys stay unread, and so are listed. Null if it is not built in.
Json read_built_in(const Entry& entry, const Kinds& kinds, const std::string& type = "") {
  const Component component(entry);
  const std::string name = to_lower(type.empty() ? component.name : type);
  const auto kind = std::ranges::find(kinds, name, [](const auto& each) { return to_lower(each.first); });
  if (kind == kinds.end()) {
    entry.gap(
        fmt::format("dtrain has {}, but no {}", fmt::join(kinds | std::views::keys, ", "), component.name));
    return nullptr;
  }
  Json section{{"type", kind->first}};
  for (const std::string& key : kind->second) {
    if (component.arguments[key]) section[key] = component.arguments[key].value();
  }
  return section;
}

/// Only the modules that are listed learn, so the rest get a rate of 0.
void add_groups(Json& optimizer, const Entry& modules, Network& student) {
  const Json common = optimizer;
  for (const Entry& entry : modules.children()) {
    if (entry["is_teacher"].flag(false)) {
      entry.gap("dtrain does not train a teacher");
      continue;
    }
    Json group{{"params", Json::array({student.module(entry["module"])})}, {"lr", common.value("lr", 0.001)}};
    group.update(read_built_in(entry, optimizers(), common["type"]));
    group.erase("type");
    optimizer["groups"].push_back(group);
  }
  optimizer["lr"] = 0;
}

Role read_role(const Entry& entry, Network& network, const std::string& root) {
  Role role{root, {".:output"}};
  for (const char* side : {"input", "output"}) {
    for (const Entry& path : entry["forward_hook"][side].children()) {
      const bool is_own =
          !path.text().starts_with('+') && !entry.either({"auxiliary_model_wrapper", "special"});
      role.hooks.push_back(fmt::format("{}:{}", is_own ? network.module(path) : path.text(), side));
    }
  }
  if (const Entry wrapper = entry.either({"auxiliary_model_wrapper", "special"})) {
    wrapper.gap("dtrain has no auxiliary models. Write a module that holds them, and give its dotted type");
  }
  if (const Entry call = entry["forward_proc"]; call && call.text() != "forward_batch_only") {
    call.gap("dtrain calls a model with its batch alone");
  }
  if (const Entry sequential = entry["sequential"]) {
    const auto modules =
        sequential.children() | std::views::transform(&Entry::text) | std::ranges::to<std::vector>();
    role.last_module = modules.empty() ? "" : modules.back();
    network.begins_with(modules)
        ? sequential.note("the whole model runs, so BatchNorm's statistics move in its later modules too")
        : sequential.gap("dtrain does not rearrange a model. Write it as a module, and give its dotted type");
  }
  return role;
}

bool uses_teacher(const Json& loss) {
  if (loss.is_string()) return loss.get_ref<const std::string&>().starts_with("teacher");
  if (loss.is_object()) return loss.contains("target") && uses_teacher(loss["target"]);
  return loss.is_array() && std::ranges::any_of(loss, uses_teacher);
}

class Stages {
 public:
  Stages(const Entry& root, Network& student, Network* teacher)
      : root_(root), student_(student), teacher_(teacher) {}

  void add(const Entry& stage) {
    Json& own = stages_.emplace_back(Json{{"epochs", stage["num_epochs"].value()}});
    read_loaders(stage);
    if (!stage["num_epochs"]) stage["num_epochs"].refuse("this key is required");
    const Entry student = stage.either({"student", "model"});
    const Role teacher =
        teacher_ != nullptr ? read_role(stage["teacher"], *teacher_, "teacher") : Role{"teacher"};
    own["loss"] =
        read_criterion(stage["criterion"], read_role(student, student_, "model"), teacher, batch_size_);
    read_frozen(student, own);
    read_optimizer(stage, own);

    stage["teacher"]["frozen_modules"].skip();
    const Entry learns = stage["teacher"]["requires_grad"];
    if (learns.flag(true) && uses_teacher(own["loss"]) && !own["optimizer"].contains("groups")) {
      learns.gap("unless the teacher's is False, torchdistill trains the teacher too, and dtrain does not");
    }
  }

  Json finish() {
    const Entry test = root_["test"]["test_data_loader"];
    if (test) data_["test"] = scored_data(test);
    note_unused_data_sets(root_["datasets"], used_);
    const Entry apex = root_["train"]["apex"];
    apex["requires"].flag(false) ? apex.gap("set train.precision in its place") : apex.skip();
    Json job{{"data", data_}, {"train", train_}};
    if (const Entry every = root_["train"]["log_freq"]) job["train"]["log_every"] = every.value();
    if (data_.contains("eval")) job["checkpoint"]["best"] = "accuracy";
    job["stages"] = stages_;
    return job;
  }

 private:
  /// A job has one for all its stages.
  void share(Json& all, const char* key, const Json& value, const Entry& entry) {
    if (stages_.size() == 1) {
      if (!value.is_null()) all[key] = value;
    } else if (all.value(key, Json()) != value) {
      entry.gap(fmt::format("it differs from the first stage's, whose {} all stages have in dtrain", key));
    }
  }

  Json data_set(const Entry& loader) {
    used_.insert(loader["dataset_id"].text());
    return read_data_set(root_["datasets"], loader);
  }

  static Entry option(const Entry& loader, const char* key) {
    return loader["kwargs"] ? loader["kwargs"][key] : loader[key];
  }

  Json scored_data(const Entry& loader) {
    for (const Entry& order : {loader["sampler"], loader["random_sample"], option(loader, "batch_size")}) {
      order.skip();
    }
    if (option(loader, "drop_last").flag(false)) {
      option(loader, "drop_last").note("dtrain scores every sample");
    }
    return data_set(loader);
  }

  void read_loaders(const Entry& stage) {
    if (const Entry loader = stage["train_data_loader"]) {
      const Entry sampler = loader["sampler"]["class_or_func"];
      const bool is_random = sampler.imported_name().ends_with(".RandomSampler");
      if (sampler && !is_random && !sampler.imported_name().ends_with(".SequentialSampler")) {
        sampler.gap("dtrain takes samples in order or shuffled");
      }
      Json train = data_set(loader);
      train["shuffle"] = is_random || loader["random_sample"].flag(false);
      if (option(loader, "drop_last").flag(false)) train["drop_last"] = true;
      share(data_, "train", train, loader);
      batch_size_ = option(loader, "batch_size").number(1);
    } else if (stages_.size() == 1) {
      loader.refuse("this key is required");
    }
    if (const Entry loader = stage["val_data_loader"]) share(data_, "eval", scored_data(loader), loader);
  }

  void read_frozen(const Entry& student, Json& stage) {
    std::vector<std::string> frozen;
    for (const Entry& path : student["frozen_modules"].children()) {
      path.text().starts_with("instance(") ? path.gap("name the modules, or give a pattern")
                                           : frozen.push_back(student_.module(path));
    }
    if (!student["requires_grad"].flag(true)) {
      student["requires_grad"].refuse("the optimizer would have nothing to train. Make it True");
    } else if (student_.has_nothing_but(frozen)) {
      student["frozen_modules"].refuse("the optimizer would have nothing to train. Leave a module out");
    }
    if (!frozen.empty()) stage["frozen"] = frozen;
  }

  void read_optimizer(const Entry& stage, Json& own) {
    const Entry entry = stage["optimizer"];
    if (!entry) {
      return stages_.size() > 1 ? entry.gap("each stage starts an optimizer of its own in dtrain")
                                : entry.refuse("this key is required");
    }
    own["optimizer"] = read_built_in(entry, optimizers());
    entry["filters_params"].skip();
    const Entry modules = entry.either({"module_wise_configs", "module_wise_params"});
    if (modules && !own["optimizer"].is_null()) add_groups(own["optimizer"], modules, student_);

    const auto passes = static_cast<int64_t>(std::clamp(entry["grad_accum_step"].number(1), 1.0, 1e6));
    const auto batch = static_cast<int64_t>(std::clamp(batch_size_, 0.0, 1e9));
    share(train_, "global_batch_size", batch * passes, entry);
    share(train_, "micro_batch_size", passes > 1 ? Json(batch) : Json(), entry);
    share(train_, "clip_grad_norm", entry["max_grad_norm"].value(), entry["max_grad_norm"]);
    if (passes > 1) {
      entry["grad_accum_step"].note("an epoch's last update takes what is left, and none of the next epoch");
    }
    if (modules && entry["max_grad_norm"]) {
      entry["max_grad_norm"].gap("dtrain's norm would also count the modules that are not listed");
    }

    const Entry scheduler = stage["scheduler"];
    if (!scheduler) return;
    const auto every = static_cast<int64_t>(std::clamp(scheduler["scheduling_step"].number(0), 0.0, 1e9));
    Json section = read_built_in(scheduler, schedulers());
    if (section.is_null()) return;
    if (every > 0 && passes % every != 0) {
      scheduler["scheduling_step"].gap("dtrain schedules by epoch or by update");
    }
    if (modules && (section.contains("max_lr") || section.value("eta_min", Json(0)) != 0)) {
      scheduler.gap("it would also give a rate to the modules that the optimizer does not list");
    }
    section["interval"] = every > 0 ? "step" : "epoch";
    own["scheduler"] = section;
  }

  const Entry& root_;
  Network& student_;
  Network* teacher_;
  std::set<std::string> used_;
  double batch_size_ = 1;
  Json data_ = Json::object();
  Json train_ = Json::object();
  Json stages_ = Json::array();
};

}  // namespace

Json read_training(const Entry& root, Network& student, Network* teacher) {
  Stages stages(root, student, teacher);
  const Entry train = root["train"];
  if (!train["stage1"]) stages.add(train);
  for (int number = 1; const Entry stage = train[fmt::format("stage{}", number)]; ++number) stages.add(stage);
  return stages.finish();
}

}  // namespace dtrain::engine::torchdistill
