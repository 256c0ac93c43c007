#include "image_files.hpp"

#include <ATen/ops/from_blob.h>

#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/engine/core/bytes.hpp"
#include "dtrain/engine/core/fingerprint.hpp"

namespace dtrain::engine {

Bitmap ImageFiles::decode(int64_t index, int channels) const {
  constexpr size_t kLargestFile = size_t{1} << 30;
  const auto file = read_file(path(index), kLargestFile);
  if (!file) throw Error("cannot read {}: {}", path(index).native(), error_text());
  if (!checksums_.empty() && checksum_contents(*file) != checksums_[index]) {
    throw UsageError("{} has changed while the job ran. Restore it to resume, or launch anew",
                     path(index).native());
  }
  try {
    return decode_image(*file, channels);
  } catch (const Error& error) {
    throw UsageError("cannot decode {}: {}; replace or remove it", path(index).native(), error.what());
  }
}

std::string ImageFiles::fingerprint() const {
  if (checksums_.empty()) checksums_ = checksum_files(folder_, names_, check_image_format);
  std::string text = fingerprint_of(checksums_);
  for (const std::string& name : names_) text.append(name) += '\0';
  return checksum(text);
}

std::string ImageFiles::fingerprint_names() const {
  return checksum(std::vector<std::string_view>(names_.begin(), names_.end()));
}

std::string ImageFiles::fingerprint_sample() const {
  constexpr int64_t kMostFiles = 1024;
  constexpr size_t kBytes = 16 << 10;
  const int64_t count = std::min(size(), kMostFiles);
  std::string digests;
  for (int64_t i = 0; i < count; ++i) {
    const std::filesystem::path file = path(i * size() / count);
    std::error_code ignored;
    digests += fmt::format("{} {}", file_size(file, ignored), checksum(read_file(file, kBytes).value_or("")));
  }
  return checksum(digests);
}

Tensor as_tensor(const Bitmap& bitmap, bool scaled) {
  const int64_t channels = bitmap.channels;
  Tensor image = at::from_blob(
      bitmap.pixels.get(), {channels, bitmap.height, bitmap.width}, {1, bitmap.width * channels, channels},
      [bitmap](void*) {}, bitmap.deep ? at::kUInt16 : at::kByte);
  if (!scaled) return image.to(at::kFloat);
  return bitmap.deep ? image.to(at::kFloat).div_(65535) : image;
}

}  // namespace dtrain::engine
