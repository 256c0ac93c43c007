#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace dtrain::engine {

/// Read-only bytes, and whatever keeps them alive.
struct Bytes {
  std::string_view view;
  std::shared_ptr<const void> owner;
};

/// Maps a file, so that the workers of a node share one copy. Throws UsageError.
Bytes map_file(const std::filesystem::path& path);

inline bool is_gzipped(std::string_view file) { return file.starts_with("\x1f\x8b\x08"); }
/// Reads a gzipped file into memory. Throws UsageError.
Bytes unpack_file(const std::filesystem::path& path);

/// XXH3 of the parts put end to end, as 16 hexadecimal digits.
std::string checksum(std::span<const std::string_view> parts);
inline std::string checksum(std::string_view bytes) { return checksum({&bytes, 1}); }
/// The same as a number.
uint64_t checksum_number(std::string_view bytes);

template <typename Plain>
std::string_view bytes_of(std::span<const Plain> items) {
  return {reinterpret_cast<const char*>(items.data()), items.size_bytes()};
}

/// Throws UsageError if `what` needs more memory than this machine has.
void require_memory(double bytes, std::string_view what);

}  // namespace dtrain::engine
