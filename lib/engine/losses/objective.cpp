#include "dtrain/engine/losses/objective.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include "dtrain/common/suggestions.hpp"
#include "dtrain/engine/device/autocast.hpp"

namespace dtrain::engine {
namespace {

constexpr std::string_view kInputSuffix = ":input";

Tree in_fp32(const Tree& tree) {
  return tree.transform(
      [](const Tensor& leaf) { return leaf.is_floating_point() ? leaf.to(at::kFloat) : leaf; });
}

at::Device device_of(const Batch& batch) {
  return Tree(Tree::List{batch.input, batch.target}).leaves().at(0).device();
}

bool holds_whole_numbers(const Tree& tree) {
  return tree.is_tensor() && tree.tensor().scalar_type() == at::kLong;
}

bool is_mask_for(const Tree& target, const Tree& scores) {
  if (!target.is_tensor() || !scores.is_tensor() || scores.tensor().dim() < 2 ||
      scores.tensor().size(1) < 2) {
    return false;
  }
  return target.tensor().sizes() == scores.tensor().narrow(1, 0, 1).sizes();
}

/// A mask that was read as an image holds its labels as floats.
Tensor labels_of(const Tensor& mask) {
  Tensor labels = mask.squeeze(1).to(at::kLong);
  if (mask.is_cpu() && mask.is_floating_point() && !labels.to(mask.dtype()).equal(mask.squeeze(1))) {
    throw UsageError(
        "class labels must be whole numbers. For masks, set scale_targets: false, and crop them without "
        "resizing");
  }
  return labels;
}

}  // namespace

Objective::Objective(const Options& parent, std::shared_ptr<Model> model, std::shared_ptr<Model> teacher)
    : model_(std::move(model)), teacher_(std::move(teacher)) {
  const auto sections = parent.sections("loss");
  if (sections.empty()) parent.refuse("loss", "this key is required");
  for (const Options& options : sections) {
    Term term{.options = options, .loss = losses().make(options), .factor = options.number("factor", 1)};
    if (!term.loss) continue;
    term.task = term.loss->task();
    term.input = read_source(options, "input", "model");
    term.target = read_source(options, "target", term.loss->default_target());
    if (!term.input.path.starts_with("model")) {
      options.refuse("input", "it must be model or one of its modules, since nothing else is trained");
    }
    terms_.push_back(std::move(term));
  }
}

Objective::Source Objective::read_source(const Options& options, const std::string& key,
                                         const std::string& fallback) const {
  Source source{options.text(key, fallback)};
  if (source.path.starts_with("teacher") && !teacher_) {
    if (options.sound()) {
      options.refuse(key, fmt::format("it is {}, but the job has no teacher", source.path));
    }
    return source;
  }
  std::vector<std::string> paths{"model", "teacher", "labels", "inputs"};
  if (std::ranges::contains(paths, source.path) || !model_) return source;
  for (const auto& [root, name] : {std::pair(model_, "model"), std::pair(teacher_, "teacher")}) {
    if (!root) continue;
    for (const auto& item : root->named_modules(name, /*include_self=*/false)) {
      auto* module = item.value()->as<Model>();
      if (module == nullptr) continue;
      paths.push_back(item.key());
      if (source.path == item.key() || source.path == item.key() + kInputSuffix.data()) {
        source.tap = &module->tap();
      }
    }
  }
  if (source.tap == nullptr) {
    options.refuse(key, fmt::format("there is no module {:?}; {}", source.path, suggest(source.path, paths)));
  }
  return source;
}

bool Objective::uses_teacher() const {
  return std::ranges::any_of(terms_,
                             [](const Term& term) { return term.target.path.starts_with("teacher"); });
}

void Objective::fit(const Batch& batch, bool token_sequence) try {
  const at::NoGradGuard no_grad;
  const Values values = run_models(batch, at::kFloat);
  for (Term& term : terms_) {
    fit_term(term, values, token_sequence);
    evaluate(term, values);
  }
  choose_metrics(values, token_sequence);
} catch (const Error& error) {
  throw UsageError("{}", error.what());
}

void Objective::try_out(const Batch& batch) const {
  const at::NoGradGuard no_grad;
  const Values values = run_models(batch, at::kFloat);
  for (const Term& term : terms_) {
    evaluate(term, values);
    if (term.task.kind != Task::Kind::kBinary || !term.target.is_data()) continue;
    const Tensor target = fetch(term.target, values).tensor();
    const Tensor outside = target.masked_select((target - 0.5).abs() > 0.501);
    if (outside.numel() == 0) continue;
    throw Error(
        "the targets of {} should be from 0 to 1, and one is {}. Save them so, or for bytes of 0 and 255 set "
        "scale_targets: true",
        term.options.name(), outside[0].item<double>());
  }
}

void Objective::fit_term(Term& term, const Values& values, bool token_sequence) {
  const Tree input = fetch(term.input, values);
  term.target.has_class_axis = term.task.kind == Task::Kind::kClasses && term.target.is_data() &&
                               term.task.class_axis.value_or(1) == 1 &&
                               is_mask_for(fetch(term.target, values), input);
  const Tree target = fetch(term.target, values);
  if (!term.target.is_data() && term.loss->count(target)) {
    throw UsageError(
        "{}: the loss weights or ignores labels, so they must come from the data: labels or inputs",
        term.options.where("target"));
  }
  if (term.task.kind != Task::Kind::kClasses || !input.is_tensor()) return;
  const AxisClues clues{
      {target, values.at("labels"), values.at("inputs")}, values.at("inputs"), token_sequence};
  const int64_t axis = settle_class_axis(term.options.where(), term.task.class_axis, input.tensor(), clues);
  if (axis != term.task.class_axis.value_or(1)) term.options.identify("class_axis", std::to_string(axis));
  term.task.class_axis = axis;
}

/// They follow the first loss that compares the model's output with the data, or else an inner module's.
/// Where none does, as in distillation, an output that has a score for each class of the labels still has an
/// accuracy.
void Objective::choose_metrics(const Values& values, bool token_sequence) {
  const bool tokens = token_sequence || holds_whole_numbers(values.at("inputs"));
  const auto choose = [&](const Task& task, const Source& output, const Source& target) {
    if (!metrics_.names().empty()) return;
    metrics_ = {task, fetch(output, values), fetch(target, values), tokens};
    scored_output_ = output;
    scored_target_ = target;
  };
  for (const bool inner : {false, true}) {
    for (const Term& term : terms_) {
      if (term.target.is_data() && (term.input.tap != nullptr) == inner) {
        choose(term.task, term.input, term.target);
      }
    }
  }
  for (const Term& term : terms_) {
    if (term.task.kind == Task::Kind::kClasses && term.input.tap == nullptr) {
      choose(term.task, term.input, {"labels"});
    }
  }
  const Tree& output = values.at("model");
  const AxisClues clues{{values.at("labels")}, values.at("inputs"), token_sequence};
  if (const auto axis = output.is_tensor() ? find_class_axis(output.tensor(), clues) : std::nullopt) {
    choose({.kind = Task::Kind::kClasses, .class_axis = axis}, {"model"}, {"labels"});
  }
}

Objective::Values Objective::run_models(const Batch& batch, at::ScalarType precision) const {
  Values values{{"inputs", batch.input}, {"labels", batch.target}};
  const Autocast autocast(device_of(batch).type(), precision);
  if (uses_teacher()) {
    const at::NoGradGuard no_grad;
    values["teacher"] = (*teacher_)(batch.input);
  }
  values["model"] = (*model_)(batch.input);
  return values;
}

Objective::Result Objective::operator()(const Batch& batch, at::ScalarType precision) const {
  const Values values = run_models(batch, precision);
  std::vector<Tensor> sums;
  sums.reserve(terms_.size());
  for (const Term& term : terms_) {
    sums.push_back(evaluate(term, values) * (term.factor * static_cast<double>(batch.samples)));
  }
  if (model_->is_training() || metrics_.names().empty()) return {at::stack(sums)};
  return {at::stack(sums), fetch(scored_output_, values), fetch(scored_target_, values)};
}

Tree Objective::fetch(const Source& source, const Values& values) {
  if (source.has_class_axis) return labels_of(values.at(source.path).tensor());
  if (source.tap == nullptr) return in_fp32(values.at(source.path));
  const Tree& tapped = source.path.ends_with(kInputSuffix) ? source.tap->input : source.tap->output;
  if (tapped.is_tensor() && !tapped.tensor().defined()) throw UsageError("{} was never called", source.path);
  return in_fp32(tapped);
}

Tensor Objective::evaluate(const Term& term, const Values& values) {
  const Operands operands{fetch(term.input, values), fetch(term.target, values), values.at("labels"),
                          term.task};
  try {
    Tensor value = term.loss->forward(operands);
    TORCH_CHECK(value.dim() == 0, "the loss must be a single number");
    return value;
  } catch (const c10::Error& error) {
    throw Error("{}: cannot compare {} with {}: {}", term.options.where(), operands.input.describe(),
                operands.target.describe(), error.what_without_backtrace());
  }
}

std::optional<Tensor> Objective::counts(const Batch& batch) const {
  const Values data{{"inputs", batch.input}, {"labels", batch.target}};
  std::optional<Tensor> result;
  for (int64_t i = 0; i < terms(); ++i) {
    const Term& term = terms_[i];
    if (!term.target.is_data()) continue;
    const auto count = term.loss->count(fetch(term.target, data));
    if (!count) continue;
    if (!result) result = at::full({terms()}, batch.samples, count->options());
    if (batch.samples > 0) (*result)[i] = *count;
  }
  return result;
}

std::string Objective::describe() const {
  std::vector<std::string> parts;
  parts.reserve(terms_.size());
  for (const Term& term : terms_) {
    const int64_t axis = term.task.class_axis.value_or(1);
    parts.push_back(fmt::format("{}{}({}, {}{})", term.factor == 1 ? "" : fmt::format("{} x ", term.factor),
                                term.options.peek("type"), term.input.path, term.target.path,
                                axis == 1 ? "" : fmt::format(", with the classes on axis {}", axis)));
  }
  return fmt::format("{}", fmt::join(parts, " + "));
}

}  // namespace dtrain::engine
