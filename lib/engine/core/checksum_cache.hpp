#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "dtrain/common/unique_fd.hpp"

namespace dtrain::engine {

/// The checksums of one set of files, as this host last found them. Losing it costs only time, so nothing
/// here fails. It is locked while it lives, so that one of a node's workers does the reading for all.
class ChecksumCache {
 public:
  struct Entry {
    uint64_t stamp = 0;  ///< Changes whenever the file may have. 0 for one that is not to be remembered.
    uint64_t checksum = 0;

    bool operator==(const Entry&) const = default;
  };

  /// `place` tells one set of files from another.
  explicit ChecksumCache(const std::string& place);

  const std::vector<Entry>& entries() const { return entries_; }
  /// Whether another process has looked at the same `names` while this one waited for it.
  bool just_verified(uint64_t names) const;

  /// `began` is when the caller began to look at the files, in wall_seconds().
  void store(const std::vector<Entry>& entries, uint64_t names, double began) const;

 private:
  struct Header {
    uint64_t format = 0;
    uint64_t names = 0;
    double began = 0;
    uint64_t checksum = 0;  ///< Of the entries.
  };

  void lock();
  void load();

  std::filesystem::path file_;  ///< Empty if the user has no cache.
  UniqueFd lock_;
  std::jthread heartbeat_;  ///< Touches the lock, to show that its holder is not suspended.
  std::optional<double> waiting_since_;
  Header header_;
  std::vector<Entry> entries_;
};

}  // namespace dtrain::engine
