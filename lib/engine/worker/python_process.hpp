#pragma once

#include "dtrain/engine/config/job_file.hpp"

namespace dtrain::engine {

/// If the job has Python components, replaces this process with a Python that runs the engine with the same
/// `words`. A worker with components of its own has no such library beside it, and is left as it is. Throws
/// UsageError.
void become_python_if_needed(const JobSource& source, const std::vector<std::string>& words);

}  // namespace dtrain::engine
