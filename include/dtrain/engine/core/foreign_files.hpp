#pragma once

#include <filesystem>
#include <string_view>

namespace dtrain::engine {

/// Throws UsageError, saying what the file is, if it is of a kind that people give in place of one that the
/// engine reads: a pickle, an archive, or what a failed download leaves. Call it only once the file has been
/// found wrong, since raw data can start with anything.
void refuse_foreign_file(const std::filesystem::path& path, std::string_view head, std::string_view remedy);

}  // namespace dtrain::engine
