#include "dtrain/engine/torchdistill/import.hpp"

#include <fmt/ranges.h>
#include <yaml-cpp/yaml.h>

#include "dtrain/common/text.hpp"
#include "sections.hpp"

namespace dtrain::engine::torchdistill {
namespace {

constexpr size_t kLongestFlow = 100;

/// Text is quoted unless it is plainly a name.
void emit(YAML::Emitter& out, const Json& value) {
  if (value.is_string()) {
    const auto& text = value.get_ref<const std::string&>();
    const bool is_name =
        !text.empty() && (std::isalpha(static_cast<unsigned char>(text[0])) != 0 || text[0] == '/') &&
        !std::set<std::string>{"true", "false", "yes", "no", "on", "off", "null", "inf", "nan"}.contains(
            to_lower(text));
    out << (is_name ? YAML::Auto : YAML::DoubleQuoted) << text;
    return;
  }
  if (!value.is_structured()) {
    value.is_null() ? out << YAML::Null : out << YAML::Auto << value.dump();
    return;
  }
  out << (dump_json(value).size() <= kLongestFlow ? YAML::Flow : YAML::Block)
      << (value.is_array() ? YAML::BeginSeq : YAML::BeginMap);
  for (const auto& [key, item] : value.items()) {
    if (value.is_object()) out << key;
    emit(out, item);
  }
  out << (value.is_array() ? YAML::EndSeq : YAML::EndMap);
}

Json read_job(const Entry& root) {
  const Entry models = root["models"];
  const Entry student_entry = models.either({"student_model", "model"});
  if (!student_entry || !root["train"]) {
    student_entry.refuse("a configuration has `train`, and `models` with a `model` or a `student_model`");
    return {};
  }
  Network student(student_entry, /*is_teacher=*/false);
  std::optional<Network> teacher;
  if (models["teacher_model"]) teacher.emplace(models["teacher_model"], /*is_teacher=*/true);
  const Json training = read_training(root, student, teacher ? &*teacher : nullptr);

  Json job{{"data", training["data"]}, {"model", student.section()}};
  if (teacher) job["teacher"] = teacher->section();
  Json train = training["train"];
  if (const Json& stages = training["stages"]; stages.size() > 1) {
    job["stages"] = stages;
  } else {
    for (const auto& [key, value] : stages[0].items()) {
      Json& holder = key == "frozen" ? job["model"] : job;
      (key == "epochs" ? train : holder)[key] = value;
    }
  }
  job["train"] = train;
  if (training.contains("checkpoint")) job["checkpoint"] = training["checkpoint"];
  root.list_unread();
  return job;
}

/// Each on one line, whatever the file's own text holds.
std::vector<std::string> lines_of(Findings& findings, Findings::Weight weight, const std::string& file) {
  std::vector<std::string> lines;
  for (const auto& [line, remark] : findings.remarks[weight]) {
    std::string& text = lines.emplace_back(fmt::format("{}:{}: {}", file, line, remark));
    std::ranges::replace_if(text, [](unsigned char letter) { return std::iscntrl(letter) != 0; }, ' ');
  }
  return lines;
}

}  // namespace

Imported import_configuration(std::string_view text, const std::string& file) {
  using enum Findings::Weight;
  const Node document = parse_document(text, file, Dialect::kForeign);
  Findings findings;
  Json job = read_job(Entry(findings, document));
  if (const auto mistakes = lines_of(findings, kMistake, file); !mistakes.empty()) {
    throw UsageError("{}", fmt::join(mistakes, "\n"));
  }
  Imported imported{.job = "# From a torchdistill configuration.\n", .gaps = lines_of(findings, kGap, file)};
  for (const std::string& note : lines_of(findings, kNote, file)) imported.job += fmt::format("# {}\n", note);
  if (!imported.gaps.empty()) job["not_imported"] = imported.gaps;
  for (const auto& [key, section] : job.items()) {
    YAML::Emitter out;
    out.SetNullFormat(YAML::LowerNull);
    out << YAML::BeginMap << key;
    emit(out, section);
    out << YAML::EndMap;
    imported.job += fmt::format("{}\n", out.c_str());
  }
  return imported;
}

}  // namespace dtrain::engine::torchdistill
