#include "launch_memory.hpp"

#include <unistd.h>

#include "dtrain/common/channel.hpp"
#include "dtrain/common/environment.hpp"
#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/random_hex.hpp"
#include "dtrain/engine/core/bytes.hpp"

namespace dtrain::engine {
namespace {

namespace fs = std::filesystem;

/// Empty unless the launcher started this very process. A script between the two may run one job after
/// another.
fs::path place_for(const std::string& name) {
  const fs::path folder = variable(channel::kRunFolderVariable);
  return folder.empty() || ::getsid(0) != ::getpid() ? fs::path() : folder / name;
}

/// What the first worker to get here has left, which is `own()` if that is this one or the disk fails.
std::string first_of(const fs::path& place, const std::function<std::string()>& own) {
  if (place.empty()) return own();
  if (auto left = read_file(place)) return *std::move(left);
  const std::string text = own();
  const fs::path whole = place.native() + '.' + random_hex(8);
  if (replace_file(whole, whole.native() + ".draft", std::array{std::string_view(text)},
                   Survives::kProcessDeath, 0600)) {
    std::ignore = ::link(whole.c_str(), place.c_str());  // Unlike a rename, it never replaces.
    ::unlink(whole.c_str());
  }
  return read_file(place).value_or(text);
}

}  // namespace

JobSource launched_source(const fs::path& path, const std::vector<std::string>& overrides) {
  const fs::path copy = place_for("job-" + checksum(path.native()) + path.extension().native());
  return {path, first_of(copy, [&] { return JobSource::read(path).text; }), overrides};
}

void confirm_launched_identity(const Identity& identity) {
  std::string own = encode_settings(identity.defining());
  const std::string first = first_of(place_for("job-identity.json"), [&] { return own; });
  if (first == own) return;
  throw UsageError(
      "the job's files have changed since it was launched: {}. Restore them to resume, or launch anew",
      differences(decode_settings(first), decode_settings(own)));
}

}  // namespace dtrain::engine
