#include "commands.hpp"
#include "dtrain/launcher/agent/launcher.hpp"
#include "dtrain/launcher/cluster/schedulers.hpp"
#include "dtrain/launcher/cluster/ssh.hpp"
#include "dtrain/launcher/options/attachment.hpp"
#include "dtrain/launcher/options/flags.hpp"
#include "dtrain/launcher/translate/translate.hpp"

namespace dtrain::cli {
namespace {

constexpr const char* kUsage = R"(Usage: dtrain launch [FLAGS] SCRIPT.py [ARGUMENT...]
       dtrain launch [FLAGS] JOB.yaml [KEY=VALUE...])";

constexpr const char* kExamples = R"(Examples:
  dtrain launch --nproc-per-node gpu train.py --lr 0.1
  dtrain launch --nproc-per-node 2 job.yaml train.epochs=1
  dtrain launch --nnodes 2:4 --rdzv-backend c10d --rdzv-endpoint gpu-01 --max-restarts 3 train.py
  dtrain launch --hosts gpu-01:8,gpu-02:8 train.py
  srun dtrain launch train.py

Flags may be spelled with underscores, and PET_NAME gives a default to each of torchrun's.
)";

constexpr const char* kSummary =
    "Runs a script or a job file on several workers. `--nproc-per-node gpu` starts one for each GPU.";

}  // namespace

std::string help_for(const char* summary, const char* usage, std::span<const options::Flag> flags) {
  CLI::App app(summary);
  app.set_help_flag();
  app.usage(usage);
  app.get_formatter()->column_width(42);
  app.get_formatter()->right_column_width(76);
  for (const options::Flag& flag : flags) {
    if (flag.group.empty()) continue;
    const std::string names =
        flag.letter != 0 ? fmt::format("-{},--{}", flag.letter, flag.name) : fmt::format("--{}", flag.name);
    CLI::Option* option =
        flag.value.empty() ? app.add_flag(names) : app.add_option(names)->type_name(std::string(flag.value));
    option->description(std::string(flag.help))->group(std::string(flag.group));
  }
  return app.help() + "\n";
}

int launch(std::span<const std::string> words) {
  options::CommandLine line(words, os::current_environment());
  if (line.has("help") || line.has("print-completion")) {
    fmt::print("{}", line.has("help")
                         ? help_for(kSummary, kUsage, options::launch_flags()) + kExamples
                         : options::completion_script(line.text("print-completion"), command_names()));
    return 0;
  }
  const bool attached = line.has("attached");
  if (attached) line = options::CommandLine(options::attachment::apply_launch_request(), {});
  if (line.has("detach")) {
    if (line.text("log-dir") == "/dev/null") {
      throw line.error("log-dir", "a job under --detach is reached through its record. Name a folder.");
    }
    if (const std::optional<int> exit_code = detach()) return *exit_code;
  }
  os::Environment environment = os::current_environment();
  translate::apply(line, environment);
  if (const auto hosts = cluster::read_hosts(line); !hosts.empty()) {
    return cluster::launch_over_ssh(line, hosts, environment);
  }
  if (cluster::is_slurm_task(environment)) cluster::apply_slurm(line, environment);
  cluster::apply_kubernetes(line, environment);
  return agent::launch(options::read_settings(line, environment), attached);
}

}  // namespace dtrain::cli
