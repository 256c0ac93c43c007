#pragma once

#include <filesystem>

#include "dtrain/engine/losses/task.hpp"

namespace dtrain::engine {

/// The model's output for one sample.
struct Prediction {
  std::filesystem::path file;        ///< The input that holds it.
  std::optional<int64_t> row;        ///< Its place there, if that is an array.
  std::filesystem::path short_name;  ///< The file's path below the folder that was given.
  Tree output;                       ///< On the host, without the batch's axis.
  Task task;                         ///< Its class axis counts the batch's.
};

class PredictionWriter {
 public:
  /// By the path: JSON lines on stdout for none, or in a .jsonl file; a .npy array of the raw outputs; or
  /// else a folder of PNG images. `inputs` are the files that must not be overwritten.
  static std::unique_ptr<PredictionWriter> open(const std::filesystem::path& path, int64_t count,
                                                std::vector<std::string> classes,
                                                const std::vector<std::filesystem::path>& inputs);
  static bool is_folder(const std::filesystem::path& path);
  virtual ~PredictionWriter() = default;

  /// Returns false if nobody reads any more.
  virtual bool write(const Prediction& prediction) = 0;
  /// A file appears only now, and whole.
  virtual void finish() {}
};

}  // namespace dtrain::engine
