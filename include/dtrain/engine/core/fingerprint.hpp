#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>

namespace dtrain::engine {

/// Given a file's first bytes, what is wrong with it; empty if nothing is. Called on several threads.
using FileCheck = std::function<std::string(std::string_view head)>;

/// A checksum of every byte of the files in `folder`, in the order of `names`, which do not count themselves.
///
/// They are read once, in parallel. For many or large files, each one's checksum is remembered in the user's
/// cache, with the size, times and inode that it had then. Throws UsageError, naming the files that cannot be
/// read or that fail `check`.
std::string fingerprint_files(const std::filesystem::path& folder, std::span<const std::string> names,
                              const FileCheck& check = {});

std::string fingerprint_file(const std::filesystem::path& path);
/// The same as for a file that holds these bytes.
std::string fingerprint_bytes(std::string_view bytes);

}  // namespace dtrain::engine
