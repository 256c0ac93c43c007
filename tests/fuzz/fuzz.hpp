#pragma once

#include <cstdlib>
#include <string_view>

namespace dtrain::testing {

/// Each fuzzer defines it. An exception that escapes counts as a fault.
void fuzz(std::string_view input);

inline void require(bool promise) {
  if (!promise) std::abort();
}

}  // namespace dtrain::testing
