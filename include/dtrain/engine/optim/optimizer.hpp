#pragma once

#include <map>

#include "dtrain/engine/optim/groups.hpp"
#include "dtrain/engine/parallel/sharding.hpp"

namespace dtrain::engine {

/// Updates this rank's shards with fused kernels, and keeps state for them alone.
class Optimizer {
 public:
  /// `rates` are any step's. `gradients` is an owned buffer.
  Optimizer(const FlatParameters& parameters, std::vector<ParameterGroup> groups,
            const std::vector<Rate>& rates, const Tensor& gradients);

  /// As in PyTorch, a parameter that had no gradient is left alone, with its state.
  void step(const std::vector<Rate>& rates, const std::vector<bool>& used);

  /// Adds host copies such as "optimizer/0.weight/exp_avg", which no sharding shows in. See
  /// Sharding::gather. If it holds_pieces(), they are views of this rank's instead: see pieces.hpp.
  void save(std::map<std::string, Tensor>& tensors, const Sharding& sharding) const;
  /// From either.
  void load(const std::map<std::string, Tensor>& tensors);

  size_t state_bytes() const;

 private:
  struct Piece {
    Tensor values, gradient;
    std::vector<Tensor> state;
    std::vector<std::string> state_names;
    int64_t updates = 0;
  };

  void save_pieces(std::map<std::string, Tensor>& tensors) const;
  std::string key(size_t entry, const std::string& name) const;

  const FlatParameters& parameters_;
  std::vector<ParameterGroup> groups_;
  std::map<std::string, Tensor> state_;  ///< Owned buffers.
  std::vector<Piece> pieces_;            ///< For each parameter.
};

}  // namespace dtrain::engine
