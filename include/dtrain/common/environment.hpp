#pragma once

#include <cstdlib>
#include <string>

namespace dtrain {

/// One of this process's environment variables; empty if it is unset.
inline std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace dtrain
