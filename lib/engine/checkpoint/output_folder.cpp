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

constexpr int kFormat = 2;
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

struct Record {
  int format = 0;
  Settings settings;
};

/// What job.json says, brought up to date. Nothing if there is none. Throws UsageError.
std::optional<Record> read_record(const fs::path& folder, const Settings& identity) {
  const fs::path path = folder / kIdentityFile;
  const auto text = read_file(path);
  if (!text && errno == ENOENT) return std::nullopt;
  if (!text) throw UsageError("cannot read {}: {}", path.native(), error_text());
  Record record;
  try {
    const auto json = nlohmann::json::parse(*text);
    record = {json.at("format"), json.at("settings")};
  } catch (const nlohmann::json::exception&) {
    throw UsageError("{} is not dtrain's record of a job; choose another output", path.native());
  }
  if (record.format > kFormat) {
    throw UsageError("{} has format {}, and this dtrain reads {}; use a newer one", path.native(),
                     record.format, kFormat);
  }
  // Format 1 knew image folders by their names alone, so what they hold now has to be taken on trust.
  for (const auto& setting : identity) {
    if (record.format == 1 && setting.first.ends_with(kSampledFilesKey)) record.settings.insert(setting);
  }
  return record;
}

/// Returns whether the folder has a record of this job in today's format. Throws UsageError if it is
/// another's.
bool check_identity(const fs::path& folder, const Settings& identity) {
  const std::optional<Record> record = read_record(folder, identity);
  for (const char* name : {"checkpoints", "metrics.jsonl", "model.safetensors", "best.safetensors"}) {
    if (record || !fs::exists(folder / name)) continue;
    throw UsageError("{} already holds {} of some other job; choose another output", folder.native(), name);
  }
  if (record && record->settings != identity) {
    throw UsageError(
        "{} holds a different job: {}. Choose another output, or remove that folder to start over",
        folder.native(), differences(record->settings, identity));
  }
  return record && record->format == kFormat;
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

fs::path default_output(const std::string& name, const Settings& defining, const Settings& identity) {
  const auto named_by = [&](bool with_files) {
    std::string text;
    for (const auto& [key, value] : defining) {
      if (with_files || !key.ends_with(kSampledFilesKey)) text += fmt::format("{}={}\n", key, value);
    }
    return fs::path("runs") / (name + "-" + checksum(text).substr(0, 10));
  };
  const fs::path today = named_by(/*with_files=*/true);
  const fs::path in_format_1 = named_by(/*with_files=*/false);
  const auto record = today == in_format_1 ? std::nullopt : read_record(in_format_1, identity);
  return record && record->settings == identity ? in_format_1 : today;
}

OutputFolder::OutputFolder(fs::path folder, const Settings& identity, std::string launch, int attempt)
    : folder_(std::move(folder)) {
  const bool recorded = check_identity(folder_, identity);
  launch = launch.empty() ? random_hex(8) : checksum(launch);
  claim_ = folder_ / fmt::format("{}{}-{}", kClaimPrefix, launch, attempt);
  std::error_code error;
  fs::create_directories(claim_, error);
  if (error) throw UsageError("cannot write in the output folder {}: {}", folder_.native(), error.message());
  lock_.reset(::open((claim_ / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  ::flock(lock_.get(), LOCK_EX);  // A file system without locks only loses the refusal of a second launch.
  try {
    take_over(launch, attempt);
    if (recorded) return;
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
