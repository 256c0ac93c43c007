#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace dtrain::engine {

inline constexpr const char* kUsage = R"(usage: dtrain-worker [--check] JOB.yaml [KEY=VALUE...]
       dtrain-worker --eval [--weights FILE] [--json] JOB.yaml [KEY=VALUE...]
       dtrain-worker --predict [--weights FILE] [--output PATH] JOB.yaml INPUT... [KEY=VALUE...]
       dtrain-worker --import-torchdistill CONFIGURATION.yaml
The training engine. Start it with dtrain launch, check, eval, predict or import.)";

/// A worker's command line. Flags may stand anywhere in it.
struct Arguments {
  enum class Command { kTrain, kCheck, kEval, kPredict, kImport, kHelp, kVersion };

  /// Throws UsageError.
  static Arguments parse(std::span<const std::string> words);

  Command command = Command::kTrain;
  std::filesystem::path job;
  std::vector<std::string> overrides;
  std::vector<std::filesystem::path> inputs;
  std::filesystem::path weights;
  std::filesystem::path output;
  bool json = false;
};

}  // namespace dtrain::engine
