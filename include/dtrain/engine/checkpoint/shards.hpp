#pragma once

// A sharded checkpoint. Each rank writes its pieces to checkpoints/step-N.TAG/, and then rank 0 writes the
// usual step-N.safetensors, which holds no tensor and names that folder. Until then it does not exist.

#include <filesystem>
#include <optional>

#include "dtrain/engine/checkpoint/tensor_file.hpp"

namespace dtrain::engine {

struct Shards {
  /// Nothing for a checkpoint that is not sharded.
  static std::optional<Shards> named_in(const TensorFile& checkpoint);
  void name_in(TensorFile& checkpoint) const;

  /// `beside` is the folder of the checkpoints.
  std::filesystem::path file(const std::filesystem::path& beside, int rank) const;
  /// Throws NotFinite, or what throw_write_error does.
  void write(const std::filesystem::path& beside, int rank, const TensorFile& pieces) const;
  bool are_intact(const std::filesystem::path& beside) const;

  std::string folder;
  int ranks = 0;
  std::map<std::string, std::vector<int64_t>> shapes;  ///< Of the parameters, by their own names.
  std::map<std::string, std::string> aliases;          ///< Further names of tied ones, each with the first.
};

/// Adds the pieces of a sharded checkpoint, mapped from their files. Throws UsageError.
void open_shards(TensorFile& checkpoint, const std::filesystem::path& beside);

/// Makes an open checkpoint, or only its `prefix`, what an unsharded job would have written.
void join_pieces(TensorFile& checkpoint, std::string_view prefix = "");

}  // namespace dtrain::engine
