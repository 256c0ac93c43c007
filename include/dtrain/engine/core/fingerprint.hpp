#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace dtrain::engine {

/// Given a file's first bytes, what is wrong with it; empty if nothing is. Called on several threads.
using FileCheck = std::function<std::string(std::string_view head)>;

/// For each of the files in `folder`, a checksum of its every byte.
///
/// They are read once, in parallel. For many or large files, each one's checksum is remembered in the user's
/// cache, with the size, times and inode that it had then. Throws UsageError, naming the files that cannot be
/// read or that fail `check`.
std::vector<uint64_t> checksum_files(const std::filesystem::path& folder, std::span<const std::string> names,
                                     const FileCheck& check = {});

/// What checksum_files gives a file that holds these bytes.
uint64_t checksum_contents(std::string_view bytes);
std::string fingerprint_of(std::span<const uint64_t> checksums);

/// For a job's identity.
std::string fingerprint_file(const std::filesystem::path& path);
/// The same as for a file that holds these bytes.
std::string fingerprint_bytes(std::string_view bytes);

}  // namespace dtrain::engine
