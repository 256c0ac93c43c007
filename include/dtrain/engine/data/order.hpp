#pragma once

#include <cstdint>
#include <functional>

#include "dtrain/engine/core/random.hpp"

namespace dtrain::engine {

/// Gives the index that stands at each position.
using Order = std::function<int64_t(int64_t position)>;

Order listed_order(std::vector<int64_t> indices);

/// A random permutation of the numbers below `size` that takes no memory, whatever the size.
Order computed_permutation(Random random, int64_t size);

}  // namespace dtrain::engine
