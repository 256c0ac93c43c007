#include "space.hpp"

#include <cmath>
#include <map>
#include <random>
#include <ranges>
#include <set>

#include "dtrain/common/error.hpp"
#include "dtrain/common/suggestions.hpp"
#include "dtrain/common/text.hpp"

namespace dtrain::sweep {
namespace {

constexpr int kDefaultDraws = 16;
/// After so many points in a row that it already has, a space counts as used up.
constexpr int kMostRepeats = 1000;

/// Splits at the commas that stand outside brackets and quotes.
std::vector<std::string> items_of(std::string_view list) {
  std::vector<std::string> items(1);
  int depth = 0;
  bool quoted = false;
  for (const char letter : list) {
    quoted ^= letter == '"';
    if (!quoted) depth += std::string_view("([{").contains(letter) - std::string_view(")]}").contains(letter);
    if (letter == ',' && depth == 0 && !quoted) {
      items.emplace_back();
    } else {
      items.back() += letter;
    }
  }
  for (std::string& item : items) item = std::string(trim(item));
  return items;
}

}  // namespace

Space::Space(std::vector<std::string> words) : words_(std::move(words)) {
  for (size_t index = 1; index < words_.size(); ++index) {
    auto dimension = read_dimension(index);
    if (!dimension) continue;
    if (std::ranges::contains(dimensions_, dimension->name, &Dimension::name)) {
      dimension->name += fmt::format("#{}", index);
    }
    if (dimension->kind == Kind::kGrid) grid_size_ *= std::ssize(dimension->values);
    if (grid_size_ > kMostTrials) {
      throw UsageError("{:.80}: the grid has over {} points. Draw from it with choice()", words_[index],
                       kMostTrials);
    }
    dimensions_.push_back(std::move(*dimension));
  }
  if (dimensions_.empty()) {
    throw UsageError(
        "there is nothing to search. Give an argument such as 'optimizer.lr=loguniform(1e-5,1e-2)' "
        "to a job file, or --lr 'grid(0.1,0.01)' to a script");
  }
}

std::optional<Space::Dimension> Space::read_dimension(size_t index) const {
  static const std::map<std::string, Kind> kKinds{{"grid", Kind::kGrid},
                                                  {"choice", Kind::kChoice},
                                                  {"randint", Kind::kInteger},
                                                  {"uniform", Kind::kUniform},
                                                  {"loguniform", Kind::kLogUniform}};
  const std::string& word = words_[index];
  const size_t open = word.find('(');
  if (open == kNowhere) return std::nullopt;
  const size_t start = word.find('=') < open ? word.find('=') + 1 : 0;
  const std::string function = to_lower(trim(word.substr(start, open - start)));
  if (!kKinds.contains(function)) {
    const std::string nearest =
        nearest_name(function, kKinds | std::views::keys | std::ranges::to<std::vector>());
    if (nearest.empty()) return std::nullopt;
    throw UsageError("{:.80}: there is no {}(). Did you mean {}()?", word, function, nearest);
  }
  const std::string_view list = trim(std::string_view(word).substr(open + 1));
  Dimension dimension{.word = index, .start = start, .kind = kKinds.at(function)};
  if (list.ends_with(')')) dimension.values = items_of(list.substr(0, list.size() - 1));
  if (dimension.values.empty() || std::ranges::contains(dimension.values, "")) {
    throw UsageError("{:.80}: write {}(a,b), in quotes so that the shell leaves it whole", word, function);
  }
  const std::string before = start > 0 ? word.substr(0, start - 1) : words_[index - 1];
  const bool is_named = (start > 0 || before.starts_with('-')) && before.find_first_not_of('-') != kNowhere;
  dimension.name =
      is_named ? before.substr(before.find_first_not_of('-')) : fmt::format("argument {}", index);
  if (dimension.kind == Kind::kGrid || dimension.kind == Kind::kChoice) return dimension;

  dimension.low = parse_number<double>(dimension.values.front()).value_or(NAN);
  dimension.high = parse_number<double>(dimension.values.back()).value_or(NAN);
  const auto is_whole = [](const std::string& value) { return parse_number<int32_t>(value).has_value(); };
  if (dimension.kind == Kind::kInteger && !std::ranges::all_of(dimension.values, is_whole)) {
    throw UsageError("{:.80}: give two whole numbers", word);
  }
  const bool is_logarithmic = dimension.kind == Kind::kLogUniform;
  if (dimension.values.size() != 2 || !std::isfinite(dimension.high - dimension.low) ||
      dimension.low >= dimension.high || (is_logarithmic && dimension.low <= 0)) {
    throw UsageError("{:.80}: give two numbers{}, the lower first", word, is_logarithmic ? " above 0" : "");
  }
  return dimension;
}

std::string Space::Dimension::value_at(double share) const {
  if (kind == Kind::kChoice) return values[static_cast<size_t>(share * static_cast<double>(values.size()))];
  if (kind == Kind::kInteger) {
    return fmt::to_string(std::llround(std::floor(std::lerp(low, high + 1, share))));
  }
  const double value = kind == Kind::kUniform ? std::lerp(low, high, share)
                                              : std::exp(std::lerp(std::log(low), std::log(high), share));
  // Short enough to read, and still a thousand steps across the range.
  const double narrowness = std::max(std::abs(low), std::abs(high)) / (high - low);
  const std::string rounded =
      fmt::format("{:.{}g}", value, 4 + static_cast<int>(std::log10(std::max(narrowness, 1.0))));
  return fmt::to_string(std::clamp(parse_number<double>(rounded).value_or(value), low, high));
}

std::vector<std::string> Space::names() const {
  return dimensions_ | std::views::transform(&Dimension::name) | std::ranges::to<std::vector>();
}

std::vector<Point> Space::draw(std::optional<int> count, uint64_t seed) const {
  const bool is_grid =
      std::ranges::all_of(dimensions_, [](const auto& each) { return each.kind == Kind::kGrid; });
  const int64_t rounds = is_grid ? 1 : (kDefaultDraws + grid_size_ - 1) / grid_size_;
  std::mt19937_64 random(seed);
  std::vector<Point> points;
  std::set<Point> seen;
  for (int repeats = 0; std::ssize(points) < count.value_or(rounds * grid_size_) && repeats < kMostRepeats;) {
    Point point;
    int64_t stride = grid_size_;
    for (const Dimension& dimension : dimensions_) {
      if (dimension.kind == Kind::kGrid) {
        stride /= std::ssize(dimension.values);
        point.push_back(dimension.values[points.size() / stride % dimension.values.size()]);
      } else {
        // The standard's distributions differ between libraries, and a sweep must draw the same when rerun.
        point.push_back(dimension.value_at(std::ldexp(static_cast<double>(random() >> 11), -53)));
      }
    }
    // A grid's first round is taken as it is, since a repeat there is what the user wrote.
    const bool is_new = seen.insert(point).second || std::ssize(points) < grid_size_;
    repeats = is_new ? 0 : repeats + 1;
    if (is_new) points.push_back(std::move(point));
  }
  return points;
}

std::vector<std::string> Space::words_at(const Point& point) const {
  std::vector<std::string> words = words_;
  for (const auto& [dimension, value] : std::views::zip(dimensions_, point)) {
    words[dimension.word].replace(dimension.start, kNowhere, value);
  }
  return words;
}

}  // namespace dtrain::sweep
