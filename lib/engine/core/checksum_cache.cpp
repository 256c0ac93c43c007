#include "checksum_cache.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <thread>

#include "dtrain/common/clock.hpp"
#include "dtrain/common/environment.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/random_hex.hpp"
#include "dtrain/engine/core/bytes.hpp"

namespace dtrain::engine {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kFormat = 1;
/// The holder may be suspended, so after this long a process reads the files itself.
constexpr double kLongestWaitSeconds = 20;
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
    if (wall_seconds() - *waiting_since_ > kLongestWaitSeconds) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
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
