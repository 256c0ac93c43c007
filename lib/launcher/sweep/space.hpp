#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace dtrain::sweep {

inline constexpr int kMostTrials = 10'000;

/// One value for each of a space's names.
using Point = std::vector<std::string>;

/// A program's arguments, of which some are to be searched: `grid(a,b)`, `choice(a,b)`, `randint(a,b)`,
/// `uniform(a,b)` or `loguniform(a,b)`, as a whole word or after its first `=`.
class Space {
 public:
  /// Throws UsageError.
  explicit Space(std::vector<std::string> words);

  /// The key before the `=`, or else the flag before the word, without dashes.
  std::vector<std::string> names() const;

  /// Distinct points, which go round the grid. There are fewer than `count` if the space has no more, and a
  /// larger count only adds to the end. Without a count it is the grid, or 16 points if some values are
  /// drawn.
  std::vector<Point> draw(std::optional<int> count, uint64_t seed) const;

  std::vector<std::string> words_at(const Point& point) const;

 private:
  enum class Kind { kGrid, kChoice, kInteger, kUniform, kLogUniform };
  struct Dimension {
    size_t word = 0;
    size_t start = 0;  ///< Where the value begins in that word.
    std::string name;
    Kind kind = Kind::kGrid;
    std::vector<std::string> values;
    double low = 0;
    double high = 0;

    /// `share` is in [0, 1).
    std::string value_at(double share) const;
  };

  std::optional<Dimension> read_dimension(size_t index) const;

  std::vector<std::string> words_;
  std::vector<Dimension> dimensions_;
  int64_t grid_size_ = 1;
};

}  // namespace dtrain::sweep
