// The commands that the engine carries out, besides training.

#include "commands.hpp"
#include "dtrain/common/channel.hpp"
#include "dtrain/common/error.hpp"
#include "dtrain/launcher/options/engine.hpp"

namespace dtrain::cli {
namespace {

constexpr const char* kWorkersFlag = "--workers,--nproc-per-node,--nproc_per_node";
constexpr const char* kJobHelp = "The job file, and any KEY=VALUE overrides";
constexpr const char* kWeightsHelp =
    "A safetensors file or a checkpoint (model.safetensors in the job's output)";

struct Flags {
  std::vector<std::string> words;
  std::string weights;
  std::string output;
  bool json = false;

  /// The job file comes first, as `launch` needs it.
  std::vector<std::string> for_engine(const char* command) const {
    std::vector<std::string> all = words;
    all.emplace_back(command);
    if (!weights.empty()) all.insert(all.end(), {"--weights", weights});
    if (!output.empty()) all.insert(all.end(), {"--output", output});
    if (json) all.emplace_back("--json");
    return all;
  }
};

/// As one process, also where this is run by a worker of some job.
[[noreturn]] void become_engine(std::vector<std::string> arguments, int planned_workers = 1) {
  os::Environment environment = os::current_environment();
  for (const char* inherited : {"RANK", channel::kAddressVariable, channel::kSpareVariable}) {
    environment.erase(inherited);
  }
  environment["WORLD_SIZE"] = std::to_string(planned_workers);
  arguments.insert(arguments.begin(), options::prepare_engine(environment));
  os::ExecArguments(arguments, environment).execute(arguments.front());
  throw Error("cannot run {}: {}", arguments.front(), error_text());
}

}  // namespace

void add_check(CLI::App& app) {
  const auto flags = std::make_shared<Flags>();
  const auto workers = std::make_shared<int>(1);
  CLI::App* command = app.add_subcommand("check", "Validate a job file and print its plan, without training");
  command->add_option("job", flags->words, kJobHelp)->required();
  command->add_option(kWorkersFlag, *workers, "Plan for this many workers (1)")
      ->type_name("N")
      ->check(CLI::Range(1, 1 << 20).description(""));
  command->callback([flags, workers] { become_engine(flags->for_engine("--check"), *workers); });
}

void add_eval(CLI::App& app) {
  const auto flags = std::make_shared<Flags>();
  const auto workers = std::make_shared<std::string>("1");
  CLI::App* command =
      app.add_subcommand("eval", "Score a job's weights on its data.test, or else its data.eval");
  command->add_option("job", flags->words, kJobHelp)->required();
  command->add_option("--weights", flags->weights, kWeightsHelp)->type_name("FILE");
  command->add_flag("--json", flags->json, "Print JSON");
  command
      ->add_option(kWorkersFlag, *workers,
                   "Share the work among this many workers, or gpu for one on each GPU (1)")
      ->type_name("N");
  command->callback([flags, workers] {
    std::vector<std::string> words = flags->for_engine("--eval");
    if (*workers == "1") become_engine(std::move(words));
    words.insert(words.begin(), {"--standalone", "--nproc-per-node", *workers});
    if (const int status = launch(words); status != 0) throw CLI::RuntimeError(status);
  });
}

void add_predict(CLI::App& app) {
  const auto flags = std::make_shared<Flags>();
  CLI::App* command = app.add_subcommand("predict", "Write what a job's trained model makes of new inputs");
  command
      ->add_option("job", flags->words,
                   "The job file; then images, folders of them or .npy arrays; and any KEY=VALUE overrides")
      ->required();
  command->add_option("--weights", flags->weights, kWeightsHelp)->type_name("FILE");
  command
      ->add_option(
          "-o,--output", flags->output,
          "A .jsonl file, a .npy file for the raw outputs, or a folder for images (JSON lines on stdout)")
      ->type_name("PATH");
  command->callback([flags] { become_engine(flags->for_engine("--predict")); });
}

void add_import(CLI::App& app) {
  const auto flags = std::make_shared<Flags>();
  CLI::App* command = app.add_subcommand("import", "Print a job file for another trainer's configuration");
  command->add_option("format", "Whose it is")->required()->check(CLI::IsMember({"torchdistill"}));
  command->add_option("configuration", flags->words, "Its YAML file")->required()->expected(1);
  command->callback([flags] { become_engine(flags->for_engine("--import-torchdistill")); });
}

}  // namespace dtrain::cli
