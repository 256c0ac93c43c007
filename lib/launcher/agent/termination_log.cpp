#include "termination_log.hpp"

#include <fcntl.h>

#include "dtrain/common/files.hpp"
#include "dtrain/common/unique_fd.hpp"
#include "dtrain/launcher/report/rendering/text.hpp"
#include "error_file.hpp"

namespace dtrain::agent {

void leave_root_cause(const report::Report& report, const os::Environment& environment) {
  if (report.outcome == report::Outcome::kSucceeded) return;
  const auto cause = report.attempts.empty() ? std::nullopt : report.attempts.back().diagnosis.root_cause;
  if (const auto file = os::lookup(environment, "TORCHELASTIC_ERROR_FILE");
      file && (cause || !report.reason.empty())) {
    write_error_file(
        *file,
        cause ? channel::Exception{cause->message, cause->traceback} : channel::Exception{report.reason},
        report.exit_code);
  }
  constexpr size_t kTerminationLogBytes = 4096;  // Kubernetes keeps no more.
  const std::string path = os::lookup(environment, "DTRAIN_TERMINATION_LOG").value_or("/dev/termination-log");
  if (const UniqueFd log{::open(path.c_str(), O_WRONLY | O_TRUNC | O_CLOEXEC)}) {
    write_all(log.get(), report::summary(report, /*colour=*/false).substr(0, kTerminationLogBytes));
  }
}

}  // namespace dtrain::agent
