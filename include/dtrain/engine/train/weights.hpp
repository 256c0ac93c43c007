#pragma once

#include "dtrain/engine/checkpoint/tensor_file.hpp"
#include "dtrain/engine/models/model.hpp"

namespace dtrain::engine {

/// What a model's outputs stand for. It travels in the metadata of weights and checkpoints.
struct OutputLabels {
  std::vector<std::string> classes;   ///< By label; empty if they have no names.
  std::optional<int64_t> class_axis;  ///< Of an output that has more than one besides the batch's.

  static OutputLabels in(const TensorFile& file);
  void add_to(TensorFile& file) const;
};

/// A file of weights, or a checkpoint's.
struct Weights {
  /// Throws UsageError.
  static Weights read(const std::filesystem::path& path);

  NamedTensors tensors;  ///< Under the model's own names.
  OutputLabels labels;
  Bytes bytes;
};

/// Builds the model of a `model` or `teacher` section, without its weights. Null if the section has a
/// mistake, since names and shapes would then mislead.
std::shared_ptr<Model> build_model(const Options& options, int64_t seed);

/// Whether the section names a file for the engine to load. A Python model's `weights` is its own argument
/// unless it ends in .safetensors.
bool has_weights(const Options& options);

/// Loads the section's `weights` into `model`, which may be null. Returns their checksum.
std::string load_weights(const Options& options, const std::shared_ptr<Model>& model);
/// The same, where only a Python model can do without. It is left in evaluation mode.
std::string load_teacher(const Options& options, const std::shared_ptr<Model>& teacher);

}  // namespace dtrain::engine
