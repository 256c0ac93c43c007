#include "commands.hpp"
#include "dtrain/common/error.hpp"
#include "dtrain/launcher/options/engine.hpp"

namespace dtrain::cli {

void add_check(CLI::App& app) {
  struct Flags {
    std::vector<std::string> job;
    int workers = 1;
  };
  const auto flags = std::make_shared<Flags>();
  CLI::App* command = app.add_subcommand("check", "Validate a job file and print its plan, without training");
  command->add_option("job", flags->job, "The job file, and any KEY=VALUE overrides")->required();
  command
      ->add_option("--workers,--nproc-per-node,--nproc_per_node", flags->workers,
                   "Plan for this many workers (1)")
      ->type_name("N")
      ->check(CLI::Range(1, 1 << 20).description(""));
  command->callback([flags] {
    os::Environment environment = os::current_environment();
    std::vector<std::string> arguments{options::prepare_engine(environment), "--check"};
    arguments.insert(arguments.end(), flags->job.begin(), flags->job.end());
    environment["WORLD_SIZE"] = std::to_string(flags->workers);
    os::Command(arguments, environment).execute(arguments.front());
    throw Error("cannot run {}: {}", arguments.front(), error_text());
  });
}

}  // namespace dtrain::cli
