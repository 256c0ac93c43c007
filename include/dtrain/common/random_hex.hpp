#pragma once

#include <string>

namespace dtrain {

/// Hex digits from the kernel's generator, fit for secrets. At most 512.
std::string random_hex(size_t digits);

}  // namespace dtrain
