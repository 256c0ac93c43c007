#include "record.hpp"

#include <fcntl.h>
#include <unistd.h>

#include "dtrain/common/files.hpp"
#include "dtrain/common/json.hpp"
#include "dtrain/launcher/os/log.hpp"

namespace dtrain::sweep {

NLOHMANN_JSON_SERIALIZE_ENUM(Trial::State, {{Trial::State::kWaiting, "waiting"},
                                            {Trial::State::kFinished, "finished"},
                                            {Trial::State::kStopped, "stopped"},
                                            {Trial::State::kFailed, "failed"}})
DTRAIN_JSON(Curve, reports, last, at_rungs, points, spacing)
DTRAIN_JSON(Trial, point, state, steps, seconds, cause, curves)

namespace {

constexpr int kTrialFormat = 1;
constexpr const char* kTrialFile = "trial.json";

std::optional<Trial> read_trial(const std::filesystem::path& file) try {
  const auto text = read_file(file);
  if (!text) return std::nullopt;
  const auto json = parse_json(*text);
  if (json.at("format") > kTrialFormat) {
    throw Error("{} is from a newer dtrain. Upgrade this one", file.native());
  }
  return json.get<Trial>();
} catch (const nlohmann::json::exception& error) {
  log::warning("{} is damaged, so its trial runs again: {}", file.native(), error.what());
  return std::nullopt;
}

}  // namespace

TrialRecord::TrialRecord(const Plan& plan) : plan_(plan) {
  std::error_code failure;
  create_directories(plan.folder(), failure);
  lock_.reset(::open((plan.folder() / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock_) {
    throw UsageError("cannot write in {}: {}. Start the sweep in another folder", plan.folder().native(),
                     failure ? failure.message() : error_text());
  }
  // This kind of lock is not passed on to the trials' keepers. Some file systems have none.
  if (::lockf(lock_.get(), F_TLOCK, 0) != 0 && (errno == EAGAIN || errno == EACCES)) {
    throw UsageError("this sweep is already running in {}. Wait for it, or stop it", plan.folder().native());
  }
}

std::vector<Trial> TrialRecord::load() const {
  std::vector<Trial> trials;
  for (const Point& point : plan_.points()) {
    const auto kept = read_trial(plan_.folder_of(trials.size()) / kTrialFile);
    trials.push_back(kept && kept->state <= Trial::State::kStopped ? *kept : Trial{});
    trials.back().point = point;
  }
  return trials;
}

void TrialRecord::prepare(size_t index) const {
  remove_all(plan_.folder_of(index));
  create_directories(plan_.folder_of(index));
}

void TrialRecord::save(size_t index, const Trial& trial) const {
  nlohmann::json json = trial;
  json["format"] = kTrialFormat;
  write_file_atomically(plan_.folder_of(index) / kTrialFile, dump_json(json) + '\n');
}

}  // namespace dtrain::sweep
