#include "dtrain/engine/data/order.hpp"

#include <bit>
#include <memory>

namespace dtrain::engine {

Order listed_order(std::vector<int64_t> indices) {
  return [list = std::make_shared<const std::vector<int64_t>>(std::move(indices))](int64_t position) {
    return (*list)[position];
  };
}

// A Feistel network permutes all numbers of an even count of bits. Applied again until the result is below
// `size`, which takes under four tries on average, it permutes those.
Order computed_permutation(Random random, int64_t size) {
  constexpr int64_t kRounds = 8;
  constexpr int kLeastHalf = 3;  // Narrower halves mix badly.
  const int half = std::max((std::bit_width(static_cast<uint64_t>(size - 1)) + 1) / 2, kLeastHalf);
  return [key = static_cast<int64_t>(random.next()), half, size](int64_t index) {
    do {
      int64_t left = index >> half;
      int64_t right = index - (left << half);
      for (int64_t round = 0; round < kRounds; ++round) {
        left = std::exchange(right,
                             left ^ Random(Purpose::kOrder, {key, round, right}).below(int64_t{1} << half));
      }
      index = left << half | right;
    } while (index >= size);
    return index;
  };
}

}  // namespace dtrain::engine
