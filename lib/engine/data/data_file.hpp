#pragma once

#include <sys/stat.h>

#include <filesystem>

#include "dtrain/engine/core/bytes.hpp"

namespace dtrain::engine {

/// A file of samples that is open for the whole of a job. A small or gzipped one is copied into memory, where
/// no edit reaches it. A large one is mapped, and so shows what is written into it later.
class DataFile {
 public:
  enum class Access { kBySize, kMapped };

  /// kMapped takes the file's own bytes, whatever they are. Throws UsageError.
  explicit DataFile(std::filesystem::path path, Access access = Access::kBySize);

  const std::filesystem::path& path() const { return path_; }
  const Bytes& bytes() const { return bytes_; }

  std::string fingerprint() const;
  /// Whether bytes() no longer match the fingerprint that was taken. It reads them only if the file was
  /// written to.
  bool has_changed() const;

 private:
  std::filesystem::path path_;
  Bytes bytes_;
  bool mapped_ = true;
  mutable struct stat seen_{};
  mutable std::string fingerprint_;
};

}  // namespace dtrain::engine
