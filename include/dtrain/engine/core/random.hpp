#pragma once

#include <cstdint>
#include <initializer_list>
#include <numeric>
#include <utility>
#include <vector>

namespace dtrain::engine {

/// What random numbers are drawn for. Each purpose has a stream of its own.
enum class Purpose : uint8_t { kSplit, kOrder, kAugmentation, kForward, kUser };

/// SplitMix64, started from coordinates such as (seed, epoch, sample). No generator lives from one step to
/// the next, so there is none to save. Unlike <random>, it gives the same numbers with every compiler.
class Random {
 public:
  Random(Purpose purpose, std::initializer_list<int64_t> coordinates)
      : state_(static_cast<uint64_t>(purpose)) {
    for (const int64_t coordinate : coordinates) state_ = next() ^ static_cast<uint64_t>(coordinate);
  }

  uint64_t next() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  int64_t below(int64_t limit) { return static_cast<int64_t>(next() % static_cast<uint64_t>(limit)); }

  double between(double low, double high) {
    return low + (high - low) * static_cast<double>(next() >> 11) * 0x1p-53;
  }

  std::vector<int64_t> permutation(int64_t size) {
    std::vector<int64_t> order(size);
    std::ranges::iota(order, 0);
    for (int64_t i = size - 1; i > 0; --i) std::swap(order[i], order[below(i + 1)]);
    return order;
  }

 private:
  uint64_t state_;
};

}  // namespace dtrain::engine
