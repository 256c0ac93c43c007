#include "dtrain/engine/core/tree.hpp"

#include <algorithm>
#include <ranges>

#include <ATen/ops/stack.h>
#include <fmt/ranges.h>

#include "dtrain/common/error.hpp"

namespace dtrain::engine {
namespace {

bool fits(const Tree& sample, const Tree& first) {
  if (sample.is_tensor() != first.is_tensor() || sample.is_list() != first.is_list()) return false;
  if (first.is_list()) return true;
  if (first.is_tensor()) {
    return sample.tensor().sizes() == first.tensor().sizes() &&
           sample.tensor().dtype() == first.tensor().dtype();
  }
  const auto key = &Tree::Map::value_type::first;
  return std::ranges::equal(sample.map(), first.map(), {}, key, key);
}

/// The path below `tree` of a leaf that is not a dense tensor.
std::optional<std::string> unsupported_leaf(const Tree& tree) {
  if (tree.is_tensor()) {
    if (tree.tensor().defined() && tree.tensor().layout() == at::kStrided) return std::nullopt;
    return "";
  }
  if (tree.is_list()) {
    for (size_t i = 0; i < tree.list().size(); ++i) {
      if (const auto path = unsupported_leaf(tree.list()[i])) return fmt::format(".{}{}", i, *path);
    }
    return std::nullopt;
  }
  for (const auto& [key, value] : tree.map()) {
    if (const auto path = unsupported_leaf(value)) return fmt::format(".{}{}", key, *path);
  }
  return std::nullopt;
}

Tree collate_maps(std::span<const Tree> samples, const std::string& name) {
  Tree::Map joined;
  for (const auto& entry : samples.front().map()) {
    Tree::List column;
    for (const Tree& sample : samples) column.push_back(sample[entry.first]);
    joined[entry.first] = collate(column, name + "." + entry.first);
  }
  return joined;
}

}  // namespace

const Tensor& Tree::tensor() const {
  if (!is_tensor()) throw Error("expected a tensor, but got {}", describe());
  return std::get<Tensor>(value_);
}

const Tree::List& Tree::list() const {
  if (!is_list()) throw Error("expected a list, but got {}", describe());
  return std::get<List>(value_);
}

const Tree::Map& Tree::map() const {
  if (is_tensor() || is_list()) throw Error("expected a map, but got {}", describe());
  return std::get<Map>(value_);
}

const Tree& Tree::operator[](const std::string& key) const {
  const auto found = map().find(key);
  if (found == map().end()) throw Error("there is no key {} in {}", key, describe());
  return found->second;
}

Tree Tree::transform(const std::function<Tensor(const Tensor&)>& function) const {
  if (is_tensor()) return function(tensor());
  Tree result = is_list() ? Tree(List()) : Tree(Map());
  result.form_ = form_;
  if (auto* items = std::get_if<List>(&result.value_)) {
    for (const Tree& item : list()) items->push_back(item.transform(function));
  } else {
    for (const auto& [key, value] : map()) std::get<Map>(result.value_)[key] = value.transform(function);
  }
  return result;
}

const Tree& Tree::main_part() const {
  if (!form_) return *this;
  const auto is_scores = [](const Tree& part) { return part.is_tensor() && part.tensor().dim() > 0; };
  if (is_list()) {
    const auto first = std::ranges::find_if(list(), is_scores);
    return first != list().end() ? *first : *this;
  }
  for (const char* key : {"logits", "out", "output"}) {
    if (map().contains(key)) return map().at(key);
  }
  auto tensors = map() | std::views::values | std::views::filter(is_scores);
  return std::ranges::distance(tensors) == 1 ? tensors.front() : *this;
}

std::vector<Tensor> Tree::leaves() const {
  std::vector<Tensor> found;
  transform([&](const Tensor& leaf) { return found.emplace_back(leaf); });
  return found;
}

std::string Tree::describe() const {
  if (is_tensor()) {
    if (!tensor().defined()) return "nothing";
    return fmt::format("{}[{}]", c10::toString(tensor().scalar_type()), fmt::join(tensor().sizes(), ", "));
  }
  std::vector<std::string> parts;
  if (is_list()) {
    for (const Tree& item : list()) parts.push_back(item.describe());
    return fmt::format("[{}]", fmt::join(parts, ", "));
  }
  for (const auto& [key, value] : map()) parts.push_back(key + ": " + value.describe());
  return fmt::format("{{{}}}", fmt::join(parts, ", "));
}

Tree collate(std::span<const Tree> samples, const std::string& name) {
  const Tree& first = samples.front();
  for (const Tree& sample : samples) {
    if (const auto path = unsupported_leaf(sample)) {
      throw UsageError("cannot batch {}{}: it is not a dense tensor", name, *path);
    }
    if (!fits(sample, first)) {
      throw UsageError("cannot batch {}: one sample has {} and another {}. Put ragged data in a list", name,
                       first.describe(), sample.describe());
    }
  }
  if (first.is_tensor()) {
    std::vector<Tensor> tensors;
    for (const Tree& sample : samples) tensors.push_back(sample.tensor());
    return at::stack(tensors);
  }
  if (!first.is_list()) return collate_maps(samples, name);
  Tree::List joined;
  for (const Tree& sample : samples) joined.insert(joined.end(), sample.list().begin(), sample.list().end());
  return joined;
}

}  // namespace dtrain::engine
