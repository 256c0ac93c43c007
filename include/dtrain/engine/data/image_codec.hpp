#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

namespace dtrain::engine {

/// Interleaved pixels.
struct Bitmap {
  std::shared_ptr<uint8_t[]> pixels;
  int64_t height = 0, width = 0;
  int channels = 0;
  bool deep = false;     ///< A value has 16 bits, not 8.
  bool indexed = false;  ///< The file has a palette.
};

/// .jpg, .jpeg or .png, in any letter case.
bool has_image_suffix(const std::filesystem::path& path);

/// Why a file that starts so cannot be decoded, such as "is a WebP image"; empty for JPEG and PNG.
std::string check_image_format(std::string_view head);

/// In place of a number of channels: the numbers that the file stores, such as a palette's indices.
inline constexpr int kStoredChannels = 0;

/// Decodes a JPEG or PNG file to 1 (grey) or 3 (RGB) channels. Alpha is dropped. It takes the files that
/// Pillow takes. Throws Error, saying what is wrong but not in which file.
Bitmap decode_image(std::string_view file, int channels);

/// Of 8-bit grey or RGB. Throws Error.
void write_png(const std::filesystem::path& path, const Bitmap& bitmap);

}  // namespace dtrain::engine
