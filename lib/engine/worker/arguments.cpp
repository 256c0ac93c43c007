#include "arguments.hpp"

#include <map>

#include "dtrain/common/error.hpp"
#include "dtrain/common/text.hpp"

namespace dtrain::engine {

Arguments Arguments::parse(std::span<const std::string> words) {
  using enum Command;
  static const std::map<std::string, Command> kCommands = {
      {"--check", kCheck}, {"--eval", kEval}, {"--predict", kPredict}, {"--import-torchdistill", kImport},
      {"--help", kHelp},   {"-h", kHelp},     {"--version", kVersion}};
  Arguments arguments;
  for (const std::string& word : words) {
    if (kCommands.contains(word)) arguments.command = kCommands.at(word);
  }
  if (arguments.command == kHelp || arguments.command == kVersion) return arguments;
  const bool scores = arguments.command == kEval;
  const bool predicts = arguments.command == kPredict;
  for (size_t i = 0; i < words.size(); ++i) {
    const std::string& word = words[i];
    const bool has_value = i + 1 < words.size();
    std::error_code ignored;
    if (kCommands.contains(word)) continue;
    if (word == "--weights" && has_value && (scores || predicts)) {
      arguments.weights = words[++i];
    } else if (word == "--output" && has_value && predicts) {
      arguments.output = words[++i];
    } else if (word == "--json" && scores) {
      arguments.json = true;
    } else if (arguments.job.empty()) {
      if (word.starts_with('-')) throw UsageError("{}", kUsage);
      arguments.job = word;
    } else if (predicts && (!word.contains("=") || std::filesystem::exists(word, ignored))) {
      arguments.inputs.emplace_back(word);
    } else {
      arguments.overrides.push_back(word);
    }
  }
  if (arguments.job.empty()) throw UsageError("{}", kUsage);
  return arguments;
}

}  // namespace dtrain::engine
