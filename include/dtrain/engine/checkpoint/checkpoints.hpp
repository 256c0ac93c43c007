#pragma once

#include <functional>
#include <future>
#include <optional>

#include "dtrain/engine/checkpoint/output_folder.hpp"
#include "dtrain/engine/checkpoint/tensor_file.hpp"
#include "dtrain/engine/core/errors.hpp"

namespace dtrain::engine {

/// In a checkpoint's metadata, and in no file of weights alone.
inline constexpr const char* kCheckpointFormatKey = "dtrain_checkpoint_format";
/// Goes before the names of the model's own tensors.
inline constexpr const char* kModelPrefix = "model/";

/// The model's own tensors in a checkpoint, still under that prefix.
std::map<std::string, Tensor> model_in(const TensorFile& state);

/// Whether that tensor is not finite. A model may keep infinities in its buffers, as masks, but not in what
/// is trained.
bool is_spoilt(const TensorFile& state, std::string_view name);

/// Throws NotFinite if any tensor is.
void require_unspoilt(const TensorFile& state, int64_t step);

/// That of a step's checkpoint, within an output folder.
std::filesystem::path checkpoint_name(int64_t step);

/// The file of an output folder's newest checkpoint, whole or not; empty if it has none.
std::filesystem::path newest_checkpoint(const std::filesystem::path& output);

/// The files under checkpoints/ of an output folder: one sealed safetensors file for each step, which
/// may name Shards.
class Checkpoints {
 public:
  Checkpoints(const OutputFolder& folder, int64_t keep) : folder_(folder), keep_(keep) {}

  /// The newest one that is whole, telling `warn` of each that it passes over, with any shards
  /// open. Nothing if there are none.
  /// Throws UsageError if all are damaged, or one is in a format that this release does not know.
  std::optional<TensorFile> load_newest(const std::function<void(const std::string&)>& warn) const;

  /// Writes on another thread, so the tensors must be the caller's own copies. Older files are removed only
  /// once this one is safe, and a state whose weights are not finite is never written.
  void save(TensorFile state, int64_t step);

  /// Waits for the save in progress, and throws if it failed.
  void wait();
  /// Whether a save is in progress. Throws if one has failed.
  bool busy();

 private:
  void write(const TensorFile& state, int64_t step) const;
  void remove_unused_shards(const TensorFile& latest, int64_t step) const;

  const OutputFolder& folder_;
  int64_t keep_;
  std::future<void> saving_;
};

}  // namespace dtrain::engine
