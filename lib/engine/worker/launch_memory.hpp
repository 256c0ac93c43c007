#pragma once

// A launch trains the job that it began with. Its first worker on a node leaves that in the run's folder, for
// those that replace it. Where there is no such folder, only the other ranks can tell a worker that it
// differs.

#include "dtrain/engine/config/identity.hpp"
#include "dtrain/engine/config/job_file.hpp"

namespace dtrain::engine {

/// The job file as it was when the launch began, whatever has become of it since. Throws UsageError.
JobSource launched_source(const std::filesystem::path& path, const std::vector<std::string>& overrides);

/// Throws UsageError if the job's data or weights have changed since then.
void confirm_launched_identity(const Identity& identity);

}  // namespace dtrain::engine
