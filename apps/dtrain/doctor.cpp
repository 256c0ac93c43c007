#include "dtrain/launcher/doctor/doctor.hpp"

#include <fmt/format.h>

#include "commands.hpp"

namespace dtrain::cli {

void add_doctor(CLI::App& app) {
  app.add_subcommand("doctor", "Check that this node can run a job")->callback([] {
    const std::vector<doctor::CheckResult> findings = doctor::examine(os::current_environment());
    fmt::print("{}", show(findings));
    if (std::ranges::contains(findings, doctor::CheckResult::Verdict::kFailure,
                              &doctor::CheckResult::verdict)) {
      throw CLI::RuntimeError(1);
    }
  });
}

}  // namespace dtrain::cli
