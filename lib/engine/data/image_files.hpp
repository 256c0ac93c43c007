#pragma once

#include <filesystem>

#include "dtrain/engine/core/tree.hpp"
#include "dtrain/engine/data/image_codec.hpp"

namespace dtrain::engine {

/// Some images of one folder, each read when it is needed.
class ImageFiles {
 public:
  ImageFiles() = default;
  ImageFiles(std::filesystem::path folder, std::vector<std::string> names)
      : folder_(std::move(folder)), names_(std::move(names)) {}

  int64_t size() const { return std::ssize(names_); }
  const std::string& name(int64_t index) const { return names_[index]; }
  std::filesystem::path path(int64_t index) const { return folder_ / names_[index]; }

  /// As decode_image. Once a fingerprint has been taken, a file that no longer matches it is refused.
  Bitmap decode(int64_t index, int channels) const;

  /// The names count too, since they give the labels and the order. Call it before threads decode.
  std::string fingerprint() const;

  // How job.json's format 2 knew a folder.
  std::string fingerprint_names() const;
  std::string fingerprint_sample() const;

 private:
  std::filesystem::path folder_;
  std::vector<std::string> names_;
  mutable std::vector<uint64_t> checksums_;
};

/// As CHW bytes, or from 16 bits as floats in [0, 1]. Unless `scaled`, as floats with the file's own values.
Tensor as_tensor(const Bitmap& bitmap, bool scaled = true);

}  // namespace dtrain::engine
