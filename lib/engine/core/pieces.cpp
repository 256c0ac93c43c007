#include "dtrain/engine/core/pieces.hpp"

#include "dtrain/common/error.hpp"
#include "dtrain/common/text.hpp"

namespace dtrain::engine {

std::string piece_name(std::string_view name, int64_t begin) { return fmt::format("{}@{}", name, begin); }

std::string_view whole_name(std::string_view name) {
  const size_t mark = name.rfind('@');
  return mark != std::string_view::npos && parse_number<int64_t>(name.substr(mark + 1)) ? name.substr(0, mark)
                                                                                        : name;
}

void copy_stretch(const std::map<std::string, at::Tensor>& state, const std::string& name, int64_t begin,
                  const at::Tensor& destination) {
  int64_t copied = 0;
  const auto take = [&](const at::Tensor& piece, int64_t start) {
    const int64_t first = std::max(begin, start);
    const int64_t count = std::min(begin + destination.numel(), start + piece.numel()) - first;
    if (count <= 0) return;
    destination.narrow(0, first - begin, count).copy_(piece.reshape(-1).narrow(0, first - start, count));
    copied += count;
  };
  if (state.contains(name)) take(state.at(name), 0);
  for (auto entry = state.lower_bound(name + '@'); entry != state.end() && whole_name(entry->first) == name;
       ++entry) {
    take(entry->second, *parse_number<int64_t>(entry->first.substr(name.size() + 1)));
  }
  if (copied != destination.numel()) throw UsageError("the saved state lacks part of {}", name);
}

}  // namespace dtrain::engine
