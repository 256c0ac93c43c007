#pragma once

#include <map>
#include <string>

#include <torch/nn/module.h>

#include "dtrain/engine/config/registry.hpp"
#include "dtrain/engine/core/tree.hpp"

namespace dtrain::engine {

/// A model, or a part of one that losses can name. It may hold any torch::nn modules.
class Model : public torch::nn::Module {
 public:
  struct Tap {
    Tree input;
    Tree output;
  };

  /// Call this, not forward(), so that a tap sees the call.
  Tree operator()(const Tree& input);

  /// From now on, keeps copies of the latest call's input and output.
  Tap& tap() { return tap_ ? *tap_ : tap_.emplace(); }
  bool tapped() const { return tap_.has_value(); }

  /// Whether its inputs are indices of an embedding. Bytes are then given to it as they are, not scaled.
  virtual bool takes_tokens() const;

 protected:
  virtual Tree forward(const Tree& input) = 0;

  /// Registers a parameter filled with `value`, unless it would outgrow the machine's memory.
  Tensor add_parameter(const std::string& name, at::IntArrayRef shape, double value = 0);

 private:
  std::optional<Tap> tap_;
};

/// A model from one tensor to another.
class Layer : public Model {
 public:
  Tensor run(const Tensor& input) { return (*this)(input).tensor(); }

 protected:
  virtual Tensor compute(const Tensor& input) = 0;

 private:
  Tree forward(const Tree& input) final { return compute(input.tensor()); }
};

/// Whole models and the layers of a Sequential alike.
Registry<Model>& models();

/// Throws UsageError if a model of this many bytes could not be trained on this machine.
void require_memory_for_model(double bytes);

/// Reads a list of patterns, each of which must cover some of the tensors' `names`, if there are any.
std::vector<std::string> read_patterns(const Options& options, const std::string& key,
                                       const std::vector<std::string>& names);

using NamedTensors = std::map<std::string, Tensor>;

/// Parameters and buffers under PyTorch's names.
NamedTensors state_dict(const Model& model);

/// Copies in the tensors whose names start with `prefix`, apart from those that `skipped` patterns cover.
/// Throws UsageError, listing what is missing, left over or of another shape.
void load_state_dict(const Model& model, const NamedTensors& source, const std::string& prefix,
                     const std::vector<std::string>& skipped = {});

}  // namespace dtrain::engine
