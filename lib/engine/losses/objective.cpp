#include "dtrain/engine/losses/objective.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include "dtrain/common/suggestions.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/engine/device/autocast.hpp"

namespace dtrain::engine {
namespace {

constexpr std::string_view kInputSuffix = ":input";
constexpr const char* kOwnLoss = "ModelLoss";
constexpr const char* kOwnLossValue = "its own loss";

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

/// Hugging Face's data for causal models has such labels, wherever they are not padding.
bool repeats_input_ids(const Tree& labels, const Tree& inputs) {
  if (!holds_whole_numbers(labels) || inputs.is_tensor() || inputs.is_list()) return false;
  const auto ids = inputs.map().find("input_ids");
  if (ids == inputs.map().end() || ids->second.describe() != labels.describe()) return false;
  const Tensor counted = labels.tensor() >= 0;
  // In masked language modelling a few labels are their inputs, by chance.
  constexpr int64_t kFewestTelling = 6;
  return counted.sum().item<int64_t>() >= kFewestTelling &&
         (~counted | (labels.tensor() == ids->second.tensor())).all().item<bool>();
}

const Tree& part_of(const Tree& tree, const std::string& key) {
  if (!tree.is_list()) return tree[key];
  const auto index = parse_number<size_t>(key);
  if (!index || *index >= tree.list().size()) throw Error("there is no item {} in {}", key, tree.describe());
  return tree.list()[*index];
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
  if (sections.empty() && model_ && model_->own_loss()) {
    add_own_loss(parent.section("loss"));
  } else if (sections.empty() && (model_ || !interpreter())) {
    parent.refuse("loss", "this key is required");
  }
  for (const Options& options : sections) {
    to_lower(options.peek("type")) == to_lower(kOwnLoss) ? add_own_loss(options) : add_term(options);
  }
}

void Objective::add_term(const Options& options) {
  Term term{.options = options,
            .name = options.peek("type"),
            .loss = losses().make(options),
            .factor = options.number("factor", 1)};
  if (!term.loss) return;
  term.input = read_source(options, "input", "model");
  term.target = read_source(options, "target", term.loss->default_target());
  term.input.is_whole = term.target.is_whole = term.loss->takes_whole_output();
  if (!term.input.root.contains("model")) {
    options.refuse("input",
                   "it must be model, teacher(model) or a module of these, since nothing else is trained");
  }
  terms_.push_back(std::move(term));
}

void Objective::add_own_loss(const Options& options) {
  options.choice("type", kOwnLoss, {kOwnLoss});
  const Term term{.options = options,
                  .name = kOwnLoss,
                  .loss = model_ ? model_->own_loss() : nullptr,
                  .factor = options.number("factor", 1),
                  .input = {kOwnLossValue},
                  .target = {.path = "batch", .is_whole = true}};
  if (term.loss) terms_.push_back(term);
  if (model_ && !term.loss) options.refuse("type", "only a Python model can return its own loss");
}

Objective::Source Objective::read_source(const Options& options, const std::string& key,
                                         const std::string& fallback) const {
  if (!options.is_list(key)) return find_source(options, key, options.text(key, fallback));
  Source list;
  for (const std::string& text : options.texts(key)) list.items.push_back(find_source(options, key, text));
  list.path = fmt::format("[{}]", fmt::join(list.items | std::views::transform(&Source::path), ", "));
  list.root = list.path;
  if (list.items.empty()) options.refuse(key, "the list is empty");
  return list;
}

Objective::Source Objective::find_source(const Options& options, const std::string& key,
                                         const std::string& text) const {
  const std::string path = text.substr(0, text.find('/'));
  Source source{.path = path, .root = path.substr(0, path.find('.'))};
  for (const std::string_view part : split(text, '/') | std::views::drop(1)) source.keys.emplace_back(part);
  const bool of_teacher = path.starts_with("teacher");
  if (of_teacher && !teacher_) {
    if (options.sound()) options.refuse(key, fmt::format("it is {}, but the job has no teacher", path));
    return source;
  }
  std::vector<std::string> paths{"model", "teacher", "teacher(model)", "teacher(labels)", "labels", "inputs"};
  if (std::ranges::contains(paths, path) || !model_) return source;
  const char* plain_root = of_teacher ? "teacher" : "model";
  const std::string root = of_teacher && std::ranges::contains(paths, source.root) ? source.root : plain_root;
  for (const auto& item : (of_teacher ? teacher_ : model_)->named_modules(root, /*include_self=*/false)) {
    auto* module = item.value()->as<Model>();
    if (module == nullptr) continue;
    paths.push_back(item.key());
    if (path == item.key() || path == item.key() + kInputSuffix.data()) source.tap = &module->tap();
  }
  if (source.tap == nullptr) {
    options.refuse(key, fmt::format("there is no module {:?}; {}", path, suggest(path, paths)));
  }
  return source;
}

std::vector<const Objective::Source*> Objective::sources_of(const Term& term) {
  std::vector<const Source*> sources;
  for (const Source* source : {&term.input, &term.target}) {
    if (source->items.empty()) sources.push_back(source);
    for (const Source& item : source->items) sources.push_back(&item);
  }
  return sources;
}

bool Objective::uses(std::string_view root) const {
  return std::ranges::any_of(
      terms_, [&](const Term& term) { return std::ranges::contains(sources_of(term), root, &Source::root); });
}

bool Objective::uses_teacher() const {
  return uses("teacher") || uses("teacher(model)") || uses("teacher(labels)");
}

void Objective::fit(const Batch& batch, DataKind data) try {
  const at::NoGradGuard no_grad;
  const Values values = run_models(batch, at::kFloat);
  for (Term& term : terms_) {
    if (data.may_pad && term.target.is_data()) term.loss->expect_padding();
    term.task = term.loss->task();
    fit_term(term, values, data.token_sequence);
    evaluate(term, values, batch);
    if (data.token_sequence && term.loss->alignment().shift > 0) {
      throw UsageError(
          "{}: the loss moves the labels on by a token, and the data set has done so already. Use {{type: "
          "CrossEntropyLoss}}",
          term.options.where());
    }
  }
  choose_metrics(values, data.token_sequence);
} catch (const Error& error) {
  throw UsageError("{}", error.what());
}

void Objective::try_out(const Batch& batch) const {
  const at::NoGradGuard no_grad;
  const Values values = run_models(batch, at::kFloat);
  for (const Term& term : terms_) {
    evaluate(term, values, batch);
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
  if (term.target.is_data() && repeats_input_ids(target, values.at("inputs"))) {
    throw UsageError(
        "{}: the labels are the input_ids themselves, so it would learn to copy them. Leave the loss out, "
        "and a "
        "Hugging Face model moves them on by a token",
        term.options.where());
  }
  const AxisHints hints{
      {target, values.at("labels"), values.at("inputs")}, values.at("inputs"), token_sequence};
  const int64_t axis = settle_class_axis(term.options.where(), term.task.class_axis, input.tensor(), hints);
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
  const Tree& output = values.at("model").main_part();
  const auto [shift, ignored] = terms_.front().loss->alignment();
  const AxisHints hints{{values.at("labels")}, values.at("inputs"), token_sequence};
  const auto axis = output.is_tensor() ? find_class_axis(output.tensor(), hints) : std::nullopt;
  if (axis && labels_fit(values.at("labels"), output.tensor(), *axis) && (shift == 0 || *axis == 2)) {
    choose({Task::Kind::kClasses, axis, ignored}, {.path = "model", .shift = -shift},
           {.path = "labels", .shift = shift});
  }
}

Objective::Values Objective::data_of(const Batch& batch) {
  return {
      {"inputs", batch.input}, {"labels", batch.target}, {"batch", Tree::List{batch.input, batch.target}}};
}

/// A tap holds only its module's latest call, and the teacher may be called three times.
void Objective::keep_taps(const std::string& root, Values& values) const {
  for (const Term& term : terms_) {
    for (const Source* source : sources_of(term)) {
      if (source->tap == nullptr || source->root != root) continue;
      const Tree& tapped = source->path.ends_with(kInputSuffix) ? source->tap->input : source->tap->output;
      if (tapped.is_tensor() && !tapped.tensor().defined()) {
        throw UsageError("{} was never called", source->path);
      }
      values[source->path] = tapped;
    }
  }
}

Objective::Values Objective::run_models(const Batch& batch, at::ScalarType precision) const {
  Values values = data_of(batch);
  const Autocast autocast(device_of(batch).type(), precision);
  const auto run_teacher = [&](const std::string& root, const Tree& input) {
    if (!uses(root)) return;
    values[root] = (*teacher_)(input);
    keep_taps(root, values);
  };
  {
    const at::NoGradGuard no_grad;
    run_teacher("teacher", batch.input);
    run_teacher("teacher(labels)", batch.target);
  }
  if (uses(kOwnLossValue)) {
    const Tree both = model_->with_loss(batch);
    values[kOwnLossValue] = both.list().front();
    values["model"] = both.list().back();
  } else {
    values["model"] = (*model_)(batch.input);
  }
  keep_taps("model", values);
  run_teacher("teacher(model)", values["model"].main_part());
  return values;
}

Objective::Result Objective::operator()(const Batch& batch, at::ScalarType precision) const {
  const Values values = run_models(batch, precision);
  std::vector<Tensor> sums;
  sums.reserve(terms_.size());
  for (const Term& term : terms_) {
    sums.push_back(evaluate(term, values, batch) * (term.factor * static_cast<double>(batch.samples)));
  }
  if (model_->is_training() || metrics_.names().empty()) return {at::stack(sums)};
  return {at::stack(sums), fetch(scored_output_, values), fetch(scored_target_, values)};
}

Tree Objective::fetch(const Source& source, const Values& values) {
  if (!source.items.empty()) {
    const auto fetch_item = [&](const Source& item) { return fetch(item, values); };
    return Tree::List(std::from_range, source.items | std::views::transform(fetch_item));
  }
  const Tree* part = &values.at(source.path);
  for (const std::string& key : source.keys) part = &part_of(*part, key);
  if (source.has_class_axis) return labels_of(part->tensor());
  if (!source.is_whole && !source.is_data()) part = &part->main_part();
  if (source.shift == 0) return in_fp32(*part);
  const Tensor& all = part->tensor();
  return in_fp32(all.narrow(1, std::max<int64_t>(source.shift, 0), all.size(1) - std::abs(source.shift)));
}

Tensor Objective::evaluate(const Term& term, const Values& values, const Batch& batch) {
  const Operands operands{fetch(term.input, values), fetch(term.target, values), values.at("labels"),
                          term.task, std::max<int64_t>(batch.samples, 1)};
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
  const Values data = data_of(batch);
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
    const auto name = [](const Source& source) {
      return fmt::format("{}{}{}", source.path, source.keys.empty() ? "" : "/", fmt::join(source.keys, "/"));
    };
    const std::string call =
        term.name == kOwnLoss
            ? "the model's own"
            : fmt::format("{}({}, {}{})", term.name, name(term.input), name(term.target),
                          axis == 1 ? "" : fmt::format(", with the classes on axis {}", axis));
    const std::string mean = term.loss->describe_mean();
    parts.push_back(fmt::format("{}{}{}", term.factor == 1 ? "" : fmt::format("{} x ", term.factor), call,
                                mean.empty() ? "" : ", a mean over " + mean));
  }
  return fmt::format("{}", fmt::join(parts, " + "));
}

}  // namespace dtrain::engine
