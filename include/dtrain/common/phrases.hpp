#pragma once

// Counts, lists, times and sizes, as messages word them.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace dtrain {

/// "1 node", "2 nodes".
std::string counted(size_t count, std::string_view noun);

/// The first `most` of the items: "a, b, and 3 more".
std::string some_of(std::span<const std::string> items, size_t most, std::string_view separator = ", ");

/// "0.4s", "12s", "3m12s", "2h05m".
std::string duration_text(double seconds);

/// "512 KiB", "1.5 GiB".
std::string bytes_text(uint64_t bytes);

}  // namespace dtrain
