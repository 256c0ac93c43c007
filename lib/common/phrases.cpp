#include "dtrain/common/phrases.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/ranges.h>

namespace dtrain {

std::string counted(size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string some_of(std::span<const std::string> items, size_t most, std::string_view separator) {
  if (items.size() <= most) return fmt::to_string(fmt::join(items, separator));
  return fmt::format("{}{}and {} more", fmt::join(items.first(most), separator), separator,
                     items.size() - most);
}

std::string duration_text(double seconds) {
  if (seconds < 9.95) return fmt::format("{:.1f}s", std::max(seconds, 0.0));
  const auto whole = std::llround(std::min(seconds, 1e12));
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

std::string bytes_text(uint64_t bytes) {
  auto amount = static_cast<double>(bytes) / 1024;
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    if (amount < 1000) return fmt::format("{:.3g} {}", amount, unit);
    amount /= 1024;
  }
  return fmt::format("{:.3g} TiB", amount);
}

}  // namespace dtrain
