#include "dtrain/launcher/sweep/sweep.hpp"

#include "commands.hpp"

namespace dtrain::cli {

int run_sweep(std::span<const std::string> words) {
  constexpr const char* kSweepUsage = R"(Usage: dtrain sweep [FLAGS] JOB.yaml [KEY=VALUE...]
       dtrain sweep [FLAGS] SCRIPT.py [ARGUMENT...])";
  constexpr const char* kSweepExamples = R"text(Examples:
  dtrain sweep --trials 32 job.yaml 'optimizer.lr=loguniform(1e-5,1e-2)'
  dtrain sweep --metric accuracy train.py --width 'grid(64,128)' --dropout 'uniform(0,0.5)'

A value may also be choice(a,b,...) or randint(a,b). A script reports its metric with dtrain.log, and
${trial_dir} in its arguments is a folder for that trial alone.
The flags of `dtrain launch` apply to each trial.
)text";
  const os::Environment environment = os::current_environment();
  const options::CommandLine line(words, environment, sweep::flags());
  if (!line.has("help")) return sweep::run(line, environment);
  fmt::print("{}{}",
             help_for("Launches a job with many settings, stops the bad ones early, and ranks them.",
                      kSweepUsage, sweep::flags()),
             kSweepExamples);
  return 0;
}

}  // namespace dtrain::cli
