#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include <ATen/core/Tensor.h>

namespace dtrain::engine {

using at::Tensor;

/// A tensor, or lists and maps of tensors nested to any depth: what data sets give and models take.
/// Asking for the wrong kind, or for a key that is not there, throws Error.
class Tree {
 public:
  using List = std::vector<Tree>;
  using Map = std::map<std::string, Tree>;

  Tree() = default;
  Tree(Tensor tensor) : value_(std::move(tensor)) {}
  Tree(List list) : value_(std::move(list)) {}
  Tree(Map map) : value_(std::move(map)) {}

  bool is_tensor() const { return std::holds_alternative<Tensor>(value_); }
  bool is_list() const { return std::holds_alternative<List>(value_); }

  const Tensor& tensor() const;
  const List& list() const;
  const Map& map() const;
  const Tree& operator[](const std::string& key) const;

  /// What a list or a map stands for in Python, such as a tuple or a model's output. Only Python reads it.
  const std::shared_ptr<const Tensor>& form() const { return form_; }
  void set_form(std::shared_ptr<const Tensor> form) { form_ = std::move(form); }
  /// Of a Python model's output that has several parts, the scores. Any other tree is its own.
  const Tree& main_part() const;

  /// The same structure with each tensor replaced.
  Tree transform(const std::function<Tensor(const Tensor&)>& function) const;
  std::vector<Tensor> leaves() const;

  /// Such as "{boxes: Float[0, 4], labels: Long[0]}".
  std::string describe() const;

 private:
  std::variant<Tensor, List, Map> value_;
  std::shared_ptr<const Tensor> form_;
};

/// Joins samples into a batch. Tensors are stacked, maps are joined key by key, and lists are put end to
/// end, which is how ragged data travels. `name` starts the path by which a misfit is reported.
Tree collate(std::span<const Tree> samples, const std::string& name);

struct Batch {
  Tree input;
  Tree target;
  int64_t samples = 0;
};

}  // namespace dtrain::engine
