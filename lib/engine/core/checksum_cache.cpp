#include "checksum_cache.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <condition_variable>
#include <cstring>

#include "dtrain/common/clock.hpp"
#include "dtrain/common/environment.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/random_hex.hpp"
#include "dtrain/engine/core/bytes.hpp"

namespace dtrain::engine {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kFormat = 1;
constexpr std::chrono::seconds kHeartbeat{1};
/// After this long without one, a process reads the files itself.
constexpr double kLongestSilenceSeconds = 5;
/// Workers that were started together get here about this close together.
constexpr double kSameStartSeconds = 1;

fs::path cache_folder() {
  if (const std::string cache = variable("XDG_CACHE_HOME"); cache.starts_with('/')) return cache + "/dtrain";
  const std::string home = variable("HOME");
  return home.starts_with('/') ? home + "/.cache/dtrain" : "";
}

/// Nodes that share a home may each have other files at one path.
std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace

ChecksumCache::ChecksumCache(const std::string& place) {
  const fs::path folder = cache_folder();
  if (folder.empty()) return;
  std::error_code ignored;
  create_directories(folder, ignored);
  file_ = folder / ("checksums-" + checksum(host_name() + ' ' + place));
  lock();
  load();
}

void ChecksumCache::lock() {
  lock_.reset(::open((file_.native() + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  while (::flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    if (!waiting_since_) waiting_since_ = wall_seconds();
    struct stat status{};
    ::fstat(lock_.get(), &status);
    const double heard = std::max(*waiting_since_, static_cast<double>(status.st_mtime));
    if (wall_seconds() - heard > kLongestSilenceSeconds) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  heartbeat_ = std::jthread([fd = lock_.get()](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any never;
    while (!never.wait_for(lock, stop, kHeartbeat, [&] { return stop.stop_requested(); })) {
      ::futimens(fd, nullptr);
    }
  });
}

void ChecksumCache::load() {
  const std::string bytes = read_file(file_).value_or("");
  if (bytes.size() < sizeof(Header)) return;
  Header header;
  std::memcpy(&header, bytes.data(), sizeof header);
  const std::string_view body = std::string_view(bytes).substr(sizeof header);
  if (header.format != kFormat || header.checksum != checksum_number(body)) return;
  header_ = header;
  entries_.resize(body.size() / sizeof(Entry));
  body.copy(reinterpret_cast<char*>(entries_.data()), entries_.size() * sizeof(Entry));
}

bool ChecksumCache::just_verified(uint64_t names) const {
  return waiting_since_ && header_.names == names && header_.began > *waiting_since_ - kSameStartSeconds;
}

void ChecksumCache::store(const std::vector<Entry>& entries, uint64_t names, double began) const {
  if (file_.empty()) return;
  const std::string_view body = bytes_of(std::span(entries));
  const Header header{kFormat, names, began, checksum_number(body)};
  replace_file(file_, file_.native() + '.' + random_hex(8), std::array{bytes_of(std::span(&header, 1)), body},
               Survives::kProcessDeath, 0600);
}

}  // namespace dtrain::engine
