#include "dtrain/engine/checkpoint/output_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "dtrain/common/json.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/common/random_hex.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/engine/core/bytes.hpp"
#include "dtrain/engine/core/errors.hpp"

namespace dtrain::engine {
namespace {

namespace fs = std::filesystem;

constexpr int kJobFormat = 3;
constexpr std::string_view kIdentityFile = "job.json";
constexpr std::string_view kClaimPrefix = ".claim-";

struct Record {
  int format = 0;
  Settings settings;

  /// The job as this record's format would describe it.
  Settings expected(const Identity& identity) const { return identity.in_format(format).fixed(); }
};

/// What job.json says. Nothing if there is none. Throws UsageError.
std::optional<Record> read_record(const fs::path& folder) {
  const fs::path path = folder / kIdentityFile;
  const auto text = read_file(path);
  if (!text && (errno == ENOENT || errno == ENOTDIR)) return std::nullopt;
  if (!text) throw UsageError("cannot read {}: {}", path.native(), error_text());
  Record record;
  try {
    const auto json = parse_json(*text);
    record = {json.at("format"), json.at("settings")};
  } catch (const nlohmann::json::exception&) {
    throw UsageError("{} is not dtrain's record of a job; choose another output", path.native());
  }
  if (record.format > kJobFormat) {
    throw UsageError("{} has format {}, and this dtrain reads {}; use a newer one", path.native(),
                     record.format, kJobFormat);
  }
  return record;
}

/// Returns the format of the folder's record of this job, or 0 if it has none. Throws UsageError if it is
/// another's.
int check_identity(const fs::path& folder, const Identity& identity) {
  const std::optional<Record> record = read_record(folder);
  for (const char* name : {"checkpoints", "metrics.jsonl", "model.safetensors", "best.safetensors"}) {
    if (record || !fs::exists(folder / name)) continue;
    throw UsageError("{} already holds {} of some other job; choose another output", folder.native(), name);
  }
  if (!record) return 0;
  if (const Settings expected = record->expected(identity); record->settings != expected) {
    throw UsageError(
        "{} holds a different job: {}. Choose another output, or remove that folder to start over",
        folder.native(), differences(record->settings, expected));
  }
  return record->format;
}

fs::path nearest_existing(const fs::path& folder) {
  std::error_code ignored;
  fs::path place = absolute(folder);
  while (!exists(place, ignored) && place.has_relative_path()) place = place.parent_path();
  return place;
}

[[noreturn]] void refuse_unwritable(const fs::path& folder, const std::string& reason) {
  throw UsageError("cannot write in the output folder {}: {}. Set output to another place", folder.native(),
                   reason);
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

fs::path default_output(const std::string& name, const Identity& identity) {
  const auto named_in = [&](int format) {
    std::string text;
    for (const auto& [key, value] : identity.in_format(format).defining()) {
      text += fmt::format("{}={}\n", key, value);
    }
    return fs::path("runs") / (name + "-" + checksum(text).substr(0, 10));
  };
  fs::path today = named_in(kJobFormat);
  std::error_code ignored;
  if (exists(today, ignored) || !exists(today.parent_path(), ignored)) return today;
  // A folder keeps the name that it was given, also once its record has been brought up to date.
  for (int format = kJobFormat - 1; format > 0; --format) {
    fs::path earlier = named_in(format);
    const auto record = read_record(earlier);
    if (record && record->settings == record->expected(identity)) return earlier;
  }
  return today;
}

std::string differences_from_output(const fs::path& folder, const Identity& identity,
                                    const std::function<bool(const std::string& key)>& matters) try {
  std::optional<Record> record = read_record(folder);
  if (!record) return "";
  Settings own = record->expected(identity);
  for (Settings* settings : {&record->settings, &own}) {
    std::erase_if(*settings, [&](const auto& entry) { return !matters(entry.first); });
  }
  return differences(record->settings, own);
} catch (const UsageError&) {
  return "";  // Such as a job file that happens to have the record's name.
}

void check_output(const fs::path& folder, const Identity& identity) {
  // Permissions do not tell what root may do, nor what a file system allows.
  const fs::path trial = nearest_existing(folder) / (".dtrain-check-" + random_hex(8));
  if (::mkdir(trial.c_str(), 0700) != 0) refuse_unwritable(folder, error_text());
  ::rmdir(trial.c_str());
  check_identity(folder, identity);
}

void require_room(const fs::path& folder, uint64_t bytes) {
  std::error_code unknown;
  const fs::space_info space = fs::space(nearest_existing(folder), unknown);
  const uint64_t room = ::geteuid() == 0 ? space.free : space.available;
  // Some network and FUSE file systems give all zeros.
  if (unknown || space.capacity == 0 || room >= bytes) return;
  throw UsageError(
      "the disk of {} is full: a checkpoint takes {}, and {} is free. Make room, or set output to "
      "another place",
      folder.native(), bytes_text(bytes), bytes_text(room));
}

void throw_write_error(int error, const std::string& what) {
  const bool full = error == ENOSPC || error == EDQUOT || error == EFBIG;
  if (full || error == EROFS || error == EACCES || error == EPERM) {
    throw PermanentError("cannot write {}: {}. {}, and run the same command to resume", what,
                         error_text(error), full ? "Make room" : "Make it writable");
  }
  throw Error(
      "cannot write {}: {}", what,
      error == ENOENT ? "the folder is gone, or a later attempt has taken it over" : error_text(error));
}

OutputFolder::OutputFolder(fs::path folder, const Identity& identity, std::string launch, int attempt)
    : folder_(std::move(folder)) {
  const int format = check_identity(folder_, identity);
  took_data_on_trust_ = format > 0 && format < kJobFormat;
  launch = launch.empty() ? random_hex(8) : checksum(launch);
  claim_ = folder_ / fmt::format("{}{}-{}", kClaimPrefix, launch, attempt);
  std::error_code error;
  fs::create_directories(claim_, error);
  if (error) refuse_unwritable(folder_, error.message());
  lock_.reset(::open((claim_ / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  ::flock(lock_.get(), LOCK_EX);  // A file system without locks only loses the refusal of a second launch.
  try {
    take_over(launch, attempt);
    if (format == kJobFormat) return;
    write(kIdentityFile,
          dump_json(nlohmann::json{{"format", kJobFormat}, {"settings", identity.fixed()}}, 2) + '\n',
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
    } else if (is_held(other) && !name.contains("revoked")) {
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
  if (!file) throw_write_error(errno, target);
  return file;
}

void OutputFolder::remove(const fs::path& name) const {
  const fs::path doomed = claim_ / name.filename();
  std::error_code ignored;
  if (::rename((folder_ / name).c_str(), doomed.c_str()) == 0) fs::remove_all(doomed, ignored);
}

}  // namespace dtrain::engine
