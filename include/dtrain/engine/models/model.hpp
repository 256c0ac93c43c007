#pragma once

#include <map>
#include <string>

#include <torch/nn/module.h>

#include "dtrain/engine/config/registry.hpp"
#include "dtrain/engine/core/tree.hpp"

namespace dtrain::engine {

class Loss;
struct StatisticsPool;

/// A model, or a part of one that losses can name. It may hold any torch::nn modules.
class Model : public torch::nn::Module {
 public:
  struct Tap {
    Tree input;
    Tree output;
  };

  /// The files that a model's library needs beside the weights to load them, by name.
  struct SidecarFiles {
    std::map<std::string, std::string> texts;
    /// Each has some of the weights again: for its name of a tensor, the model's.
    std::map<std::string, std::map<std::string, std::string>> weights;
  };

  /// Called around each call.
  struct Hooks {
    std::function<void()> before;
    std::function<void(const Tree& output)> after;
  };

  /// Call this, not forward(), so that a tap sees the call.
  Tree operator()(const Tree& input);

  /// From now on, keeps copies of the latest call's input and output.
  Tap& tap();
  /// Replaces any that it had.
  void set_hooks(Hooks hooks);
  /// Whether its calls are watched, by a tap or by hooks, and so cannot be fused with a neighbour's.
  bool tapped() const { return tap_ || hooks_.before; }

  /// Whether its inputs are indices of an embedding. Bytes are then given to it as they are, not scaled.
  virtual bool takes_tokens() const;

  /// Moves it to the device. Unless `with_parameters`, only its buffers.
  virtual void place(at::Device device, bool channels_last, bool with_parameters);

  /// Whether this very module has batch statistics that ranks can pool. With null it stops pooling them.
  virtual bool has_statistics() const { return false; }
  virtual void share_statistics(const std::shared_ptr<StatisticsPool>& /*pool*/) {}

  // Only a Python model has these.

  /// Whether it was built to pool its statistics, with SyncBatchNorm.
  virtual bool insists_on_sharing() const { return false; }
  /// False for a container that is never called, such as a ModuleList.
  virtual bool is_called() const { return true; }
  /// The Loss that passes on what with_loss() gives; null if it cannot compute its own.
  virtual std::shared_ptr<Loss> own_loss() { return nullptr; }
  /// A list of its own loss and its output.
  virtual Tree with_loss(const Batch& /*batch*/) { return {}; }
  virtual SidecarFiles sidecar_files() const { return {}; }
  /// Its own names for its classes, by label, if it has any.
  virtual std::vector<std::string> classes() const { return {}; }

 protected:
  virtual Tree forward(const Tree& input) = 0;

  /// For a module that is called from elsewhere: it must report its calls by enter() and leave() from now on.
  virtual void start_reporting() {}
  void enter(const Tree& input);
  void leave(const Tree& output);

  /// Registers a parameter filled with `value`, unless it would outgrow the machine's memory.
  Tensor add_parameter(const std::string& name, at::IntArrayRef shape, double value = 0);

 private:
  std::optional<Tap> tap_;
  Hooks hooks_;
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
