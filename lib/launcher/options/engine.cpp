#include "dtrain/launcher/options/engine.hpp"

#include <unistd.h>

#include <fmt/format.h>

#include "dtrain/common/channel.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/options/settings.hpp"
#include "dtrain/launcher/os/capture.hpp"

namespace dtrain::options {
namespace {

namespace fs = std::filesystem;

constexpr double kPatienceSeconds = 60;
constexpr const char* kLocateTorch =
    "import importlib.util, os; "
    "print(os.path.dirname(os.path.realpath(os.path.join(importlib.util.find_spec('torch').origin, "
    "'../lib/libtorch_cpu.so'))))";

/// What the dynamic loader makes of the engine, without running it.
struct Libraries {
  fs::path libtorch_folder;
  std::string problem;
};

Libraries trace(const fs::path& engine, os::Environment environment) {
  environment["LD_TRACE_LOADED_OBJECTS"] = "1";
  const os::Captured listing = os::capture({engine}, environment, kPatienceSeconds);
  Libraries libraries;
  if (!listing.succeeded) libraries.problem = trim(listing.output);
  for (const std::string_view line : split(listing.output, '\n')) {
    if (line.contains("not found")) {
      const bool missing = line.contains("=>");
      if (libraries.problem.empty()) {
        libraries.problem = missing ? fmt::format("{} is missing", words(line).front()) : trim(line);
      }
    } else if (const size_t path = line.find("libtorch_cpu.so => "); path != std::string_view::npos) {
      const size_t start = line.find("=> ") + 3;
      libraries.libtorch_folder = fs::path(line.substr(start, line.rfind(" (") - start)).parent_path();
    }
  }
  return libraries;
}

/// PyPI's, conda's and the plain archive all state it in the same place.
std::optional<std::string> version_of(const fs::path& libtorch_folder) {
  const std::string text =
      read_file(libtorch_folder / "../share/cmake/Torch/TorchConfigVersion.cmake").value_or("");
  const auto pieces = split(text, '"');
  return pieces.size() > 1 ? std::optional<std::string>(pieces[1]) : std::nullopt;
}

void name_python(os::Environment& environment) try {
  environment[channel::kPythonVariable] = choose_python(environment).path;
} catch (const UsageError&) {
  return;  // Most jobs need none.
}

void add_python_torch(os::Environment& environment) try {
  const os::Captured located =
      os::capture({choose_python(environment).path, "-c", kLocateTorch}, environment, kPatienceSeconds);
  if (!located.succeeded) return;
  const auto before = os::lookup(environment, "LD_LIBRARY_PATH");
  environment["LD_LIBRARY_PATH"] = std::string(trim(located.output)) + (before ? ":" + *before : "");
} catch (const UsageError&) {
  return;  // No Python means no torch of Python's, which the caller goes on to report.
}

}  // namespace

fs::path engine_folder() { return os::own_executable().parent_path().parent_path() / "libexec/dtrain"; }

std::optional<std::string> engine_libtorch_version() {
  const auto text = read_file(engine_folder() / "libtorch-version");
  return text ? std::optional<std::string>(trim(*text)) : std::nullopt;
}

fs::path prepare_engine(os::Environment& environment) {
  const fs::path engine = engine_folder() / "dtrain-worker";
  const auto wanted = engine_libtorch_version();
  if (!wanted || ::access(engine.c_str(), X_OK) != 0) {
    throw Error(
        "a job file needs the training engine, and this dtrain has none at {}. Install dtrain again "
        "with pip, beside torch 2.11 or newer. Python scripts do not need it.",
        engine.native());
  }
  Libraries libraries = trace(engine, environment);
  if (libraries.libtorch_folder.empty()) {
    add_python_torch(environment);
    libraries = trace(engine, environment);
  }
  const std::string found =
      libraries.libtorch_folder.empty() ? *wanted : version_of(libraries.libtorch_folder).value_or(*wanted);
  if (found != *wanted) {
    libraries.problem = fmt::format("the one in {} is {}", libraries.libtorch_folder.native(), found);
  }
  if (!libraries.problem.empty()) {
    throw Error(
        "the training engine was built for LibTorch {0}, and {1}. Install torch=={0} in this environment, or "
        "install dtrain again from source, which builds it for yours. Python scripts are not affected.",
        *wanted, libraries.problem);
  }
  name_python(environment);
  return engine;
}

}  // namespace dtrain::options
