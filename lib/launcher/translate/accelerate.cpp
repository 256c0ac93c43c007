// The installed Accelerate is asked what it would launch. That takes seconds, so its answers are kept.

#include <sys/stat.h>

#include <fmt/ranges.h>

#include "dtrain/common/files.hpp"
#include "dtrain/common/json.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/options/settings.hpp"
#include "dtrain/launcher/os/capture.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/runs/registry.hpp"
#include "launchers.hpp"

namespace dtrain::translate {
namespace {

#include "ask_accelerate.inc"

constexpr double kPatienceSeconds = 600;
constexpr size_t kKeptAnswers = 64;

struct Answer {
  std::string error;
  std::string note;
  os::Environment variables;
  std::map<std::string, std::string> flags;
  std::vector<std::string> files;  ///< Those that it depends on.
  size_t valid_for = 0;            ///< See state_of.
};
DTRAIN_JSON(Answer, error, note, variables, flags, files, valid_for)

/// A hash of the question and of the files as they are now.
size_t state_of(std::string question, const std::vector<std::string>& files) {
  for (const std::string& file : files) {
    struct stat seen{};
    ::stat(file.c_str(), &seen);
    question +=
        fmt::format("\n{} {} {} {}", seen.st_ino, seen.st_size, seen.st_ctim.tv_sec, seen.st_ctim.tv_nsec);
  }
  return std::hash<std::string>()(question);
}

std::optional<Answer> parse_answer(std::string_view text) try {
  return parse_json(text).get<Answer>();
} catch (const nlohmann::json::exception&) {
  return std::nullopt;
}

Answer ask(const std::vector<std::string>& command, const os::Environment& environment) {
  const std::string output = os::capture(command, environment, kPatienceSeconds).output;
  const auto answer = parse_answer(std::string_view(output).substr(output.rfind('\x1e') + 1));
  if (!answer) throw Error("cannot ask Accelerate with {}: {}", command.front(), trim(output));
  if (!answer->error.empty()) throw UsageError("Accelerate: {}", answer->error);
  return *answer;
}

Answer recall_or_ask(const std::vector<std::string>& command, const os::Environment& environment) {
  os::Environment steady = environment;
  for (const char* name : {"_", "OLDPWD", "SHLVL"}) steady.erase(name);
  // The start of the machine stands for its GPUs.
  const std::string question =
      fmt::format("{} {} {} {}", command, steady, std::filesystem::current_path().native(), os::boot_id());
  const auto file = runs::state_folder("accelerate").transform([&](const std::filesystem::path& folder) {
    return folder / std::to_string(state_of(question, {}) % kKeptAnswers);
  });
  const auto kept = file.and_then([](const auto& path) { return read_file(path); }).and_then(parse_answer);
  if (kept && kept->valid_for == state_of(question, kept->files)) return *kept;

  Answer answer = ask(command, environment);
  answer.valid_for = state_of(question, answer.files);
  try {
    if (file) write_file_atomically(*file, dump_json(nlohmann::json(answer)), 0600);
  } catch (const Error& error) {
    log::debug("Accelerate's answer is not kept: {}", error.what());
  }
  return answer;
}

}  // namespace

os::Environment from_accelerate(options::CommandLine& line, const os::Environment& environment) {
  const std::vector<std::string> words = line.take_accelerate_words();
  if (words.empty()) return {};
  line.require_program();
  std::vector<std::string> command{options::choose_python(environment).path, "-c",
                                   std::string(kEmbeddedFiles[0].second)};
  command.append_range(words);
  Answer answer = recall_or_ask(command, environment);
  if (!answer.note.empty()) log::warning("{}", answer.note);

  const bool starts_hosts = line.has("hosts") || line.has("hostfile");
  if (starts_hosts) answer.flags.erase("node-rank");
  if (starts_hosts) answer.flags.erase("hostfile");
  for (const auto& [flag, value] : answer.flags) line.set_default(flag, value, "Accelerate's settings");
  return answer.variables;
}

}  // namespace dtrain::translate
