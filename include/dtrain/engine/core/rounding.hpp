#pragma once

#include <cstdint>

namespace dtrain::engine {

inline int64_t divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }

inline int64_t round_up(int64_t size, int64_t unit) { return divide_up(size, unit) * unit; }

}  // namespace dtrain::engine
