#pragma once

#include <filesystem>

#include "dtrain/engine/core/bytes.hpp"
#include "dtrain/engine/core/tree.hpp"

namespace dtrain::engine {

/// An array as a file stores it: in the file's memory, type and byte order.
struct StoredArray {
  Tensor values;
  bool big_endian = false;

  /// Some of `values`, with reals as floats and whole numbers as int64.
  Tensor widened(const Tensor& part) const;
};

bool is_npy(std::string_view file);

// These throw UsageError.
StoredArray parse_idx(const std::filesystem::path& path, const Bytes& file);
StoredArray parse_npy(const std::filesystem::path& path, const Bytes& file);

}  // namespace dtrain::engine
