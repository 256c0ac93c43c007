#include <algorithm>
#include <vector>

#include "commands.hpp"
#include "dtrain/common/error.hpp"
#include "dtrain/common/suggestions.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/health/reading.hpp"
#include "dtrain/launcher/options/engine.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/os/pipe.hpp"
#include "dtrain/launcher/sweep/sweep.hpp"

namespace dtrain::cli {
namespace {

constexpr int kUsageExitCode = 2;

std::string version() {
  const auto libtorch = options::engine_libtorch_version();
  return fmt::format("dtrain {} (built with GCC {}), {}", DTRAIN_VERSION, __VERSION__,
                     libtorch ? "engine for LibTorch " + *libtorch : "without the engine");
}

void add_commands(CLI::App& app) {
  app.add_subcommand("launch", "Run a script or a job file on several workers; takes torchrun's flags");
  app.add_subcommand("sweep", "Search for the best settings of a job file or a script");
  for (const auto add : {add_inspect, add_status, add_top, add_profile, add_runs, add_logs, add_wait,
                         add_stop, add_check, add_eval, add_predict, add_import, add_store, add_doctor}) {
    add(app);
  }
}

std::string advice_for(const std::string& word) {
  if (word.starts_with('-') || word.contains(".")) return "In place of `torchrun`, write `dtrain launch`.";
  const std::string nearest = nearest_name(word, command_names());
  return nearest.empty() ? "See `dtrain --help`." : fmt::format("Did you mean {}?", nearest);
}

int run_subcommand(int argc, char** argv) {
  CLI::App app(
      "Starts a distributed training job, keeps it running through failures, and says what went wrong.",
      "dtrain");
  app.require_subcommand(1);
  app.set_version_flag("--version", version);
  app.set_help_flag("-h,--help", "Print this help; each command has its own");
  add_commands(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::RuntimeError& failure) {
    return failure.get_exit_code();
  } catch (const CLI::ParseError& error) {
    if (argc > 1 && app.get_subcommands().empty()) {
      throw UsageError("'{}' is not a command. {}", argv[1], advice_for(argv[1]));
    }
    throw UsageError("{}. See `dtrain --help`.", error.what());
  }
  return 0;
}

}  // namespace

std::vector<std::string> command_names() {
  CLI::App app;
  add_commands(app);
  std::vector<std::string> names;
  for (const CLI::App* command : app.get_subcommands(nullptr)) names.push_back(command->get_name());
  return names;
}

}  // namespace dtrain::cli

int main(int argc, char** argv) {
  using namespace dtrain;
  os::fill_standard_streams();
  try {
    if (argc > 1 && std::string_view(argv[1]) == "help") {  // `help logs` is `logs --help`.
      static std::string flag = "--help";
      argv[1] = flag.data();
      std::rotate(argv + 1, argv + 2, argv + argc);
    }
    if (argc > 1 && std::string_view(argv[1]) == "launch") {
      return cli::launch(std::vector<std::string>(argv + 2, argv + argc));
    }
    if (argc > 1 && std::string_view(argv[1]) == "sweep") {
      return cli::run_sweep(std::vector<std::string>(argv + 2, argv + argc));
    }
    if (argc == 2 && std::string_view(argv[1]) == sweep::kDescribeCommand) {
      fmt::print("{}\n", sweep::describe_node(os::current_environment()));
      return 0;
    }
    if (argc == 2 && std::string_view(argv[1]) == health::kReaderCommand) {
      health::print_readings();
      std::_Exit(0);  // A thread is still inside NVML.
    }
    return cli::run_subcommand(argc, argv);
  } catch (const std::exception& error) {
    log::write(log::Level::kError, error.what());
    return dynamic_cast<const UsageError*>(&error) != nullptr ? cli::kUsageExitCode : 1;
  }
}
