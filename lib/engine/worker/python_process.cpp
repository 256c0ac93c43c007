#include "python_process.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include "dtrain/common/channel.hpp"
#include "dtrain/common/environment.hpp"
#include "dtrain/common/error.hpp"
#include "dtrain/engine/config/interpreter.hpp"

namespace dtrain::engine {
namespace {

/// The engine's C++ runtime is loaded first, since torch would load the system's, which may be too old.
constexpr const char* kBootstrap = R"(import ctypes, importlib.util, sys
runtime, folder, job = sys.argv[1:4]
if not importlib.util.find_spec("torch"):
    sys.exit("dtrain: the job has Python components, and %s has no torch. Set PYTHON_EXEC to one that has" % sys.executable)
ctypes.CDLL(runtime)
sys.path[0] = folder + "/python"
from dtrain._engine.host import become_worker
become_worker(folder, job, sys.argv[4:])
)";

std::string runtime_library() {
  Dl_info found{};
  ::dladdr(reinterpret_cast<void*>(&std::terminate), &found);
  return found.dli_fname;
}

}  // namespace

void become_python_if_needed(const JobSource& source, const std::vector<std::string>& words) {
  if (interpreter() != nullptr || !JobFile(source).uses_python()) return;
  const std::filesystem::path folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  if (!exists(folder / "libdtrain_python.so")) return;

  const std::string chosen = variable(channel::kPythonVariable);
  std::vector<std::string> command{
      chosen.empty() ? "python3" : chosen, "-u", "-c", kBootstrap, runtime_library(), folder, source.path};
  command.append_range(words);
  std::vector<char*> pointers;
  pointers.reserve(command.size() + 1);
  for (std::string& word : command) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  ::execvp(pointers.front(), pointers.data());
  throw UsageError("the job has Python components, and {} cannot be run: {}. Set PYTHON_EXEC",
                   command.front(), error_text());
}

}  // namespace dtrain::engine
