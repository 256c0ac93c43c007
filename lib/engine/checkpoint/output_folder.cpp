#include "dtrain/engine/checkpoint/output_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <fmt/ranges.h>

#include "dtrain/common/error.hpp"
#include "dtrain/common/json.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/common/random_hex.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/engine/core/bytes.hpp"

namespace dtrain::engine {
namespace {

namespace fs = std::filesystem;

constexpr int kFormat = 1;
constexpr std::string_view kIdentityFile = "job.json";
constexpr std::string_view kClaimPrefix = ".claim-";

std::string differences(const Settings& before, const Settings& now) {
  constexpr size_t kMostListed = 5;
  const auto value = [](const Settings& settings, const std::string& key) {
    return settings.contains(key) ? settings.at(key) : "unset";
  };
  Settings all = before;
  all.insert(now.begin(), now.end());
  std::vector<std::string> changes;
  for (const auto& [key, ignored] : all) {
    if (value(before, key) == value(now, key)) continue;
    changes.push_back(fmt::format("{} was {} and is now {}", key, value(before, key), value(now, key)));
  }
  return some_of(changes, kMostListed, "; ");
}

bool is_held(const fs::path& claim) {
  const UniqueFd lock(::open((claim / "lock").c_str(), O_RDWR | O_CLOEXEC));
  return lock && ::flock(lock.get(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

/// Renames first, because that takes the claim's powers away in one step.
void revoke(const fs::path& claim) {
  const fs::path revoked = claim.parent_path() / fmt::format("{}revoked-{}", kClaimPrefix, random_hex(8));
  if (::rename(claim.c_str(), revoked.c_str()) != 0 && errno != ENOENT) {
    throw Error("cannot remove {}: {}", claim.native(), error_text());
  }
  std::error_code ignored;
  fs::remove_all(revoked, ignored);
}

}  // namespace

OutputFolder::OutputFolder(fs::path folder, const Settings& identity, std::string launch, int attempt)
    : folder_(std::move(folder)) {
  check_identity(identity);
  launch = launch.empty() ? random_hex(8) : checksum(launch);
  claim_ = folder_ / fmt::format("{}{}-{}", kClaimPrefix, launch, attempt);
  std::error_code error;
  fs::create_directories(claim_, error);
  if (error) throw UsageError("cannot write in the output folder {}: {}", folder_.native(), error.message());
  lock_.reset(::open((claim_ / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  ::flock(lock_.get(), LOCK_EX);  // A file system without locks only loses the refusal of a second launch.
  try {
    take_over(launch, attempt);
    if (fs::exists(folder_ / kIdentityFile)) return;
    write(kIdentityFile, dump_json(nlohmann::json{{"format", kFormat}, {"settings", identity}}, 2) + '\n',
          Survives::kPowerCut);
  } catch (...) {
    release();
    throw;
  }
}

OutputFolder::~OutputFolder() { release(); }

void OutputFolder::release() const {
  std::error_code ignored;
  fs::remove_all(claim_, ignored);
}

void OutputFolder::check_identity(const Settings& identity) const {
  const fs::path path = folder_ / kIdentityFile;
  const auto text = read_file(path);
  if (!text) {
    if (errno != ENOENT) throw UsageError("cannot read {}: {}", path.native(), error_text());
    for (const char* name : {"checkpoints", "metrics.jsonl", "model.safetensors", "best.safetensors"}) {
      if (!fs::exists(folder_ / name)) continue;
      throw UsageError("{} already holds {} of some other job; choose another output", folder_.native(),
                       name);
    }
    return;
  }
  Settings before;
  try {
    nlohmann::json::parse(*text).at("settings").get_to(before);
  } catch (const nlohmann::json::exception&) {
    throw UsageError("{} is not dtrain's record of a job; choose another output", path.native());
  }
  if (before == identity) return;
  throw UsageError("{} holds a different job: {}. Choose another output, or remove that folder to start over",
                   folder_.native(), differences(before, identity));
}

void OutputFolder::take_over(const std::string& launch, int attempt) const {
  const std::string ours = fmt::format("{}{}-", kClaimPrefix, launch);
  std::vector<fs::path> stale;
  for (const auto& entry : fs::directory_iterator(folder_)) {
    const fs::path& other = entry.path();
    const std::string name = other.filename();
    if (!name.starts_with(kClaimPrefix) || other == claim_) continue;
    if (name.starts_with(ours)) {
      if (parse_number<int>(name.substr(ours.size())) > attempt) {
        throw Error("a later attempt has taken over {}", folder_.native());
      }
    } else if (is_held(other) && name.find("revoked") == std::string::npos) {
      throw UsageError("{} is in use by another run; wait for it to end, or choose another output",
                       folder_.native());
    }
    stale.push_back(other);
  }
  std::ranges::for_each(stale, revoke);
}

UniqueFd OutputFolder::write(const fs::path& name, std::span<const std::string_view> parts,
                             Survives survives) const {
  const fs::path target = folder_ / name;
  // A worker that has lost its claim must not make a folder either.
  if (::access(claim_.c_str(), F_OK) == 0) ::mkdir(target.parent_path().c_str(), 0777);
  UniqueFd file = replace_file(target, claim_ / random_hex(16), parts, survives);
  if (!file) {
    throw Error("cannot write {}: {}", target.native(),
                errno == ENOENT ? "the folder is gone, or a later attempt has taken it over" : error_text());
  }
  return file;
}

void OutputFolder::remove(const fs::path& name) const {
  const fs::path doomed = claim_ / name.filename();
  if (::rename((folder_ / name).c_str(), doomed.c_str()) == 0) ::unlink(doomed.c_str());
}

}  // namespace dtrain::engine
