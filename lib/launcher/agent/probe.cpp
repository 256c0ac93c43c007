#include "probe.hpp"

#include <unistd.h>

#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/runs/registry.hpp"

namespace dtrain::agent {
namespace {

#include "probe_files.inc"

}  // namespace

std::optional<std::filesystem::path> install_probe() try {
  const auto parent = runs::state_folder("probe");
  if (!parent) throw Error("neither the home folder nor $TMPDIR can be written");
  std::filesystem::path folder = (*parent / kEmbeddedHash).lexically_normal();
  if (folder.native().contains(':')) {
    throw Error("{} has a colon, which PYTHONPATH cannot hold", folder.native());
  }
  for (const auto& [name, text] : kEmbeddedFiles) {
    // The package that scripts import is alone in its folder, so that nothing else becomes importable with
    // it.
    const std::filesystem::path file = (name.starts_with("dtrain/") ? folder / "packages" : folder) / name;
    if (::access(file.c_str(), R_OK) == 0) continue;
    create_directories(file.parent_path());
    write_file_atomically(file, text);
  }
  return folder;
} catch (const std::runtime_error& error) {
  log::warning("Python workers run without the probe: {}. Set XDG_STATE_HOME to another folder.",
               error.what());
  return std::nullopt;
}

}  // namespace dtrain::agent
