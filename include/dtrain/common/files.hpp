#pragma once

#include <sys/types.h>

#include <filesystem>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "dtrain/common/unique_fd.hpp"

namespace dtrain {

/// The first `limit` bytes of a file, or nothing (with errno set) if it cannot be read. Works on /proc.
std::optional<std::string> read_file(const std::filesystem::path& path,
                                     size_t limit = std::numeric_limits<size_t>::max());

/// The same for an open descriptor.
std::optional<std::string> read_all(int fd, size_t limit = std::numeric_limits<size_t>::max());

/// Fills `block` unless the input ends first, and returns the part that it filled.
std::optional<std::string_view> read_block(int fd, std::span<char> block);

/// Writes every byte, waiting if the descriptor is full. Returns false, with errno set, on failure.
bool write_all(int fd, std::string_view bytes);

/// What a finished write must outlive. Surviving a power cut costs two syncs.
enum class Survives { kProcessDeath, kPowerCut };

/// Writes `draft` and renames it to `target`, so that a reader sees the old contents or the new, never a
/// part. Returns the file, open for adding to; or nothing, with errno set and no draft left.
UniqueFd replace_file(const std::filesystem::path& target, const std::filesystem::path& draft,
                      std::span<const std::string_view> parts, Survives survives, mode_t mode = 0666);

/// The same through a draft beside `path`, to outlive this process. Throws Error.
void write_file_atomically(const std::filesystem::path& path, std::string_view contents, mode_t mode = 0666);

}  // namespace dtrain
