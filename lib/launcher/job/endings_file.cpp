#include "dtrain/launcher/job/endings_file.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <array>

#include "dtrain/common/files.hpp"
#include "dtrain/common/random_hex.hpp"
#include "dtrain/launcher/runs/registry.hpp"

namespace dtrain::job {
namespace {

constexpr const char* kFolder = "launches";
constexpr const char* kFile = "ended.json";

}  // namespace

std::string load_endings() {
  const auto folder = runs::state_folder(kFolder);
  return folder ? read_file(*folder / kFile).value_or("") : "";
}

void save_ending(const rendezvous::Ending& ending) {
  const auto folder = runs::state_folder(kFolder);
  if (!folder) return;
  const UniqueFd lock(::open((*folder / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  ::flock(lock.get(), LOCK_EX);
  const std::string text = add_ending(read_file(*folder / kFile).value_or(""), ending);
  replace_file(*folder / kFile, *folder / random_hex(8), std::array<std::string_view, 1>{text},
               Survives::kProcessDeath, 0600);
}

}  // namespace dtrain::job
