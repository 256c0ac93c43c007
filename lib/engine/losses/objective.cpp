#include "dtrain/engine/losses/objective.hpp"

#include <algorithm>

#include <ATen/autocast_mode.h>
#include <fmt/ranges.h>

#include "dtrain/common/suggestions.hpp"

namespace dtrain::engine {
namespace {

constexpr std::string_view kInputSuffix = ":input";

class Autocast {
 public:
  Autocast(at::DeviceType device, at::ScalarType precision) : device_(device) {
    if (precision == at::kFloat) return;
    at::autocast::set_autocast_dtype(device, precision);
    at::autocast::set_autocast_cache_enabled(false);  // A weight is cast once a pass anyway.
    at::autocast::set_autocast_enabled(device, true);
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() { at::autocast::set_autocast_enabled(device_, false); }

 private:
  at::DeviceType device_;
};

Tree in_fp32(const Tree& tree) {
  return tree.transform(
      [](const Tensor& leaf) { return leaf.is_floating_point() ? leaf.to(at::kFloat) : leaf; });
}

at::Device device_of(const Batch& batch) {
  return Tree(Tree::List{batch.input, batch.target}).leaves().at(0).device();
}

}  // namespace

Objective::Objective(const Options& parent, std::shared_ptr<Model> model, std::shared_ptr<Model> teacher)
    : model_(std::move(model)), teacher_(std::move(teacher)) {
  const auto sections = parent.sections("loss");
  if (sections.empty()) parent.refuse("loss", "this key is required");
  for (const Options& options : sections) {
    Term term{
        .loss = losses().make(options), .factor = options.number("factor", 1), .where = options.where()};
    if (!term.loss) continue;
    term.type = options.peek("type");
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
  if (std::ranges::count(paths, source.path) > 0 || !model_) return source;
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

Objective::Result Objective::operator()(const Batch& batch, at::ScalarType precision) const {
  Values values{{"inputs", batch.input}, {"labels", batch.target}};
  {
    const Autocast autocast(device_of(batch).type(), precision);
    if (uses_teacher()) {
      const at::NoGradGuard no_grad;
      values["teacher"] = (*teacher_)(batch.input);
    }
    values["model"] = (*model_)(batch.input);
  }
  std::vector<Tensor> sums;
  sums.reserve(terms_.size());
  for (const Term& term : terms_) {
    sums.push_back(evaluate(term, values) * (term.factor * static_cast<double>(batch.samples)));
  }
  return {values["model"], at::stack(sums)};
}

Tree Objective::fetch(const Source& source, const Values& values) {
  if (source.tap == nullptr) return in_fp32(values.at(source.path));
  const Tree& tapped = source.path.ends_with(kInputSuffix) ? source.tap->input : source.tap->output;
  if (tapped.is_tensor() && !tapped.tensor().defined()) throw UsageError("{} was never called", source.path);
  return in_fp32(tapped);
}

Tensor Objective::evaluate(const Term& term, const Values& values) {
  const Operands operands{fetch(term.input, values), fetch(term.target, values), values.at("labels")};
  try {
    Tensor value = term.loss->forward(operands);
    TORCH_CHECK(value.dim() == 0, "the loss must be a single number");
    return value;
  } catch (const c10::Error& error) {
    throw Error("{}: cannot compare {} with {}: {}", term.where, operands.input.describe(),
                operands.target.describe(), error.what_without_backtrace());
  }
}

std::optional<Tensor> Objective::counts(const Batch& batch) const {
  std::optional<Tensor> result;
  for (int64_t i = 0; i < terms(); ++i) {
    const auto count = terms_[i].target.path == "labels" ? terms_[i].loss->count(batch.target) : std::nullopt;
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
    parts.push_back(fmt::format("{}{}({}, {})", term.factor == 1 ? "" : fmt::format("{} x ", term.factor),
                                term.type, term.input.path, term.target.path));
  }
  return fmt::format("{}", fmt::join(parts, " + "));
}

}  // namespace dtrain::engine
