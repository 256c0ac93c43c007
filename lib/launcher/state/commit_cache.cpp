#include "commit_cache.hpp"

#include "dtrain/common/clock.hpp"
#include "dtrain/launcher/os/timer.hpp"

namespace dtrain::state {
namespace {

constexpr double kShortestWriteInterval = 30;
/// Of the time that the disk may spend on the folder.
constexpr double kWriteShare = 0.05;
/// Of the memory limit, which stays free for the job to grow in.
constexpr uint64_t kReserveDivisor = 10;

/// Headers grow with their numbers, and a trainer's history with its steps.
uint64_t with_room_to_grow(uint64_t size) { return size + size / 256 + (64 << 10); }

std::set<Part> names_of(const Parts& parts) {
  std::set<Part> names;
  for (const auto& [part, buffer] : parts) names.insert(part);
  return names;
}

}  // namespace

void CommitCache::open(const std::string& folder, const std::string& launch) {
  launch_ = launch;
  if (attempts_++ == 0) first_opened_ = monotonic_seconds();
  if (folder == (folder_ ? folder_->path().native() : "")) return;
  finish_write();
  const std::scoped_lock lock(mutex_);
  folder_.reset();
  written_.reset();
  next_write_ = 0;
  if (!folder.empty()) known_ = folder_.emplace(folder).commits();
}

double CommitCache::restarts_per_second() const {
  return attempts_ > 1 ? (attempts_ - 1) / (monotonic_seconds() - first_opened_) : 0;
}

std::vector<Holding> CommitCache::holdings() const {
  std::map<Commit, std::set<Part>> all;
  for (const auto& [commit, parts] : held_) all[commit] = names_of(parts);
  for (const Commit& commit : folder_ ? folder_->commits() : std::set<Commit>()) {
    all[commit].merge(folder_->parts(commit));
  }
  std::vector<Holding> holdings;
  for (const auto& [commit, parts] : all) {
    holdings.push_back(Holding::of(commit, parts));
    holdings.back().was_whole = folder_ && folder_->was_whole(commit);
  }
  return holdings;
}

std::shared_ptr<Buffer> CommitCache::find(const Commit& commit, const Part& part) const {
  const std::scoped_lock lock(mutex_);
  const auto parts = held_.find(commit);
  if (parts != held_.end() && parts->second.contains(part)) return parts->second.at(part);
  return folder_ ? Buffer::of_file(folder_->file(commit, part)) : nullptr;
}

bool CommitCache::in_memory(const Commit& commit) const { return held_.contains(commit); }

std::string CommitCache::place_in_folder(const Commit& commit) const {
  return folder_ ? (folder_->path() / commit.name()).native() : "";
}

const PartServer& CommitCache::server() {
  if (!server_) {
    server_.emplace([this](const Commit& commit, const Part& part) { return find(commit, part); });
  }
  return *server_;
}

std::shared_ptr<Buffer> CommitCache::take(const Part& part, uint64_t size) {
  std::shared_ptr<Buffer> found;
  for (auto [each, end] = pool_.equal_range(part); each != end;) {
    const bool is_free = each->second.use_count() == 1;
    if (is_free && !found && each->second->capacity() >= size) found = each->second;
    each = is_free && each->second != found ? pool_.erase(each) : std::next(each);
  }
  if (!found) found = pool_.emplace(part, allocate(with_room_to_grow(size)))->second;
  found->resize(size);
  return found;
}

void CommitCache::prepare(const Parts& parts) try {
  for (const auto& [part, buffer] : parts) take(part, buffer->size());
} catch (const Error&) {
  return;  // The next take() will say so.
}

std::shared_ptr<Buffer> CommitCache::allocate(uint64_t capacity) {
  const uint64_t reserve = resources_.memory_limit_bytes() / kReserveDivisor;
  const uint64_t available = resources_.memory_available_bytes();
  if (available > reserve && capacity <= available - reserve) return Buffer::in_memory(capacity);
  if (!folder_) {
    throw Error(
        "two copies of it would leave less than a tenth of the node's {} MiB of memory. Give "
        "dtrain.State a folder, or the job more memory",
        resources_.memory_limit_bytes() >> 20);
  }
  say(log::Level::kWarning,
      fmt::format("memory is short, so state is kept in {}, and less often", folder_->path().native()));
  return Buffer::in_folder(folder_->path(), capacity);
}

void CommitCache::hold(const Commit& commit, const Part& part, std::shared_ptr<Buffer> buffer) {
  const std::scoped_lock lock(mutex_);
  held_[commit][part] = std::move(buffer);
}

void CommitCache::keep_only(const std::optional<Commit>& commit) {
  const std::scoped_lock lock(mutex_);
  kept_ = commit;
  std::erase_if(held_, [&](const auto& held) { return held.first != commit; });
  // Those of a part that is no longer made here, as after a resize.
  std::erase_if(pool_, [&](const auto& each) {
    return !held_.empty() && !held_.begin()->second.contains(each.first) && each.second.use_count() == 1;
  });
}

bool CommitCache::wants_write() const { return folder_ && monotonic_seconds() >= next_write_; }

bool CommitCache::writing() {
  if (write_ && write_->seconds.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    finish_write();
  }
  return write_.has_value();
}

void CommitCache::write_kept() {
  if (!folder_) return;
  known_.insert(*kept_);
  // The thread lets go of the buffers as soon as it is done.
  auto work = [this, commit = *kept_, parts = held_.at(*kept_), known = known_]() mutable {
    return write(commit, std::exchange(parts, {}), known);
  };
  write_ = {*kept_, std::async(std::launch::async, std::move(work))};
}

std::optional<double> CommitCache::write(const Commit& commit, const Parts& parts,
                                         const std::set<Commit>& known) try {
  const double start = monotonic_seconds();
  folder_->write(commit, parts);
  if (Holding::of(commit, folder_->parts(commit)).is_whole()) folder_->settle(commit, known);
  say(log::Level::kDebug, fmt::format("wrote the state of step {}", commit.step));
  return monotonic_seconds() - start;
} catch (const std::exception& error) {
  say(log::Level::kWarning, fmt::format("{}. The folder keeps the state that it had.", error.what()));
  return std::nullopt;
}

void CommitCache::finish_write() {
  if (!write_) return;
  const std::optional<double> seconds = write_->seconds.get();
  if (seconds) written_ = write_->commit;
  next_write_ = monotonic_seconds() + std::max(kShortestWriteInterval, seconds.value_or(0) / kWriteShare);
  write_.reset();
}

void CommitCache::finish_older_write() {
  if (write_ && write_->commit != kept_) finish_write();
}

void CommitCache::settle(const Commit& commit) try {
  folder_->settle(commit, known_);
  std::erase_if(known_, [&](const Commit& old) { return old.step < commit.step; });
  written_.reset();
} catch (const Error& error) {
  say(log::Level::kWarning, error.what());
}

void CommitCache::write_all() {
  finish_write();
  if (!folder_) return;
  for (const auto& [commit, parts] : held_) {
    if (!commit.tag.starts_with(launch_)) continue;
    known_.insert(commit);
    write(commit, parts, known_);
  }
}

void CommitCache::say(log::Level level, const std::string& text) {
  const std::scoped_lock lock(mutex_);
  if (level == log::Level::kWarning && !warnings_.insert(text).second) return;
  os::post(io_, [level, text] { log::write(level, text); });
}

}  // namespace dtrain::state
