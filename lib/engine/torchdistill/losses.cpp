#include "dtrain/common/text.hpp"
#include "sections.hpp"

namespace dtrain::engine::torchdistill {
namespace {

constexpr const char* kWholeOutput = ".:output";

/// The terms of a criterion, as they are added.
class Terms {
 public:
  Terms(const Role& student, const Role& teacher, double batch_size)
      : student_(student), teacher_(teacher), batch_size_(batch_size) {}

  /// `is_original` is the old form's `org_term`, which is given the models' outputs.
  void add(const Entry& term, bool is_original) {
    const double factor = term.either({"weight", "factor"}).number(1);
    const Entry criterion = term["criterion"];
    if (!criterion || factor == 0) return term.skip();
    const Component loss(criterion);
    const Entry wrapper = term["criterion_wrapper"];
    const Entry operands = wrapper ? Component(wrapper).arguments : term["params"];
    if (wrapper && Component(wrapper).name != "SimpleLossWrapper") {
      return wrapper.gap("dtrain has only SimpleLossWrapper");
    }
    if (loss.name == "KDLoss" && add_distillation(loss.arguments, factor)) return;
    if (loss.name == "ATLoss") return add_attention(loss.arguments, factor);
    if (operands || is_original) return add_plain(loss, operands, factor);
    add_hooked(loss, factor);
  }

  Json take() { return std::move(list_); }

 private:
  void append(Json section, double factor, const Json& input, const Json& target) {
    if (input != "model") section["input"] = input;
    if (target != "labels") section["target"] = target;
    if (factor != 1) section["factor"] = factor;
    list_.push_back(std::move(section));
  }

  void append_python(Json section, const Entry& reduction, double factor, const Json& input,
                     const Json& target) {
    if (reduction.text() != "sum") return append(std::move(section), factor, input, target);
    reduction.note("it is a mean times the batch size, so a shorter last batch counts as much as the others");
    append({{"type", "dtrain.torchdistill.PerSample"}, {"loss", std::move(section)}}, factor * batch_size_,
           input, target);
  }

  std::string operand(const Entry& side) const {
    if (side["uses_label"].flag(false) || !side["module_path"]) return "labels";
    return (side["is_from_teacher"].flag(false) ? teacher_ : student_)
        .source(side["module_path"], side["io"]);
  }

  void add_plain(const Component& loss, const Entry& operands, double factor) {
    const Entry& given = loss.arguments;
    const std::string input = operands ? operand(operands["input"]) : student_.source(kWholeOutput);
    const std::string target = operand(operands["target"]);
    const bool is_mean = !given["reduction"] || given["reduction"].text() == "mean";
    const bool is_classes = loss.name == "CrossEntropyLoss" && target == "labels" &&
                            given.has_only({"reduction", "label_smoothing", "ignore_index"});
    const bool is_distance =
        (loss.name == "MSELoss" || loss.name == "L1Loss") && given.has_only({"reduction"});
    const bool built_in = is_mean && (is_classes || is_distance);
    Json section{{"type", built_in || loss.name.contains('.') ? loss.name : "torch.nn." + loss.name}};
    section.update(built_in ? given.arguments({"reduction"}) : given.arguments());
    append_python(std::move(section), given["reduction"], factor, input, target);
  }

  bool add_distillation(const Entry& given, double factor) {
    if ((given["reduction"] && given["reduction"].text() != "batchmean") ||
        !given.has_only({"student_module_path", "student_module_io", "teacher_module_path",
                         "teacher_module_io", "temperature", "alpha", "beta", "reduction"})) {
      return false;
    }
    const double temperature = given["temperature"].number(1);
    const double alpha = given["alpha"].number(0);
    Json section{{"type", "KDLoss"}, {"temperature", temperature}, {"alpha", alpha}};
    if (given["beta"]) section["beta"] = given["beta"].number(1);
    // Without the labels' term, torchdistill leaves out both beta and the temperature's square.
    if (alpha == 0) section["beta"] = 1 / (temperature * temperature);
    append(std::move(section), factor,
           student_.source(given["student_module_path"], given["student_module_io"]),
           teacher_.source(given["teacher_module_path"], given["teacher_module_io"]));
    return true;
  }

  void add_attention(const Entry& given, double factor) {
    for (const Entry& pair : given["at_pairs"].children()) {
      append({{"type", "ATLoss"}, {"mode", given["mode"] ? given["mode"].text() : "code"}},
             factor * pair.either({"weight", "factor"}).number(1),
             student_.source(pair["student"]["path"], pair["student"]["io"]),
             teacher_.source(pair["teacher"]["path"], pair["teacher"]["io"]));
    }
  }

  /// torchdistill's own class, with every hook.
  void add_hooked(const Component& loss, double factor) {
    Json inner{{"type", loss.name.contains('.') ? loss.name : "torchdistill.losses.mid_level." + loss.name}};
    inner.update(with_weights_for_factors(loss.arguments.arguments()));
    Json inputs = Json::array();
    Json targets = Json::array();
    for (const std::string& hook : student_.hooks) inputs.push_back(student_.source(hook));
    for (const std::string& hook : teacher_.hooks) targets.push_back(teacher_.source(hook));
    targets.push_back("labels");
    append_python({{"type", "dtrain.torchdistill.HookedLoss"},
                   {"loss", inner},
                   {"student", student_.hooks},
                   {"teacher", teacher_.hooks}},
                  loss.arguments["reduction"], factor, inputs, targets);
  }

  /// Today's classes would pass over the old form's `factor`.
  static Json with_weights_for_factors(const Json& given) {
    if (!given.is_object()) return given;
    Json renamed = Json::object();
    for (const auto& [key, value] : given.items()) {
      renamed[key == "factor" ? "weight" : key] = with_weights_for_factors(value);
    }
    return renamed;
  }

  const Role& student_;
  const Role& teacher_;
  double batch_size_;
  Json list_ = Json::array();
};

}  // namespace

std::string Role::source(std::string_view hook) const {
  const std::string_view path = hook.substr(0, hook.rfind(':'));
  if (path == ".") return last_module.empty() ? root : root + "." + last_module;
  return fmt::format("{}.{}{}", root, path, hook.ends_with(":input") ? ":input" : "");
}

std::string Role::source(const Entry& path, const Entry& side) const {
  const std::string hook = path ? fmt::format("{}:{}", path.text(), side.text()) : kWholeOutput;
  if (hooks.empty()) {
    path.refuse("it is the teacher's, and there is no teacher_model");
  } else if (!std::ranges::contains(hooks, hook)) {
    path.refuse(
        fmt::format("the {}'s forward_hook does not list {} under {}", root, path.text(), side.text()));
  }
  return source(hook);
}

Json read_criterion(const Entry& criterion, const Role& student, const Role& teacher, double batch_size) {
  const Component sum(criterion);
  if (sum.name != "WeightedSumLoss" && sum.name != "GeneralizedCustomLoss") {
    criterion.gap("dtrain has only WeightedSumLoss and GeneralizedCustomLoss");
    return Json::array();
  }
  const Entry holder = sum.arguments ? sum.arguments : criterion;
  Terms terms(student, teacher, batch_size);
  terms.add(holder["org_term"], /*is_original=*/true);
  for (const Entry& term : holder["sub_terms"].children()) terms.add(term, /*is_original=*/false);
  Json list = terms.take();
  if (const double factor = holder["model_term"]["weight"].number(0); factor != 0) {
    list.push_back({{"type", "ModelLoss"}, {"factor", factor}});
  }
  if (list.empty()) criterion.gap("it has no term that dtrain can carry over");
  return list.size() == 1 ? list.front() : list;
}

}  // namespace dtrain::engine::torchdistill
