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
  bool deep = false;  ///< A value has 16 bits, not 8.
};

/// .jpg, .jpeg or .png, in any letter case.
bool has_image_suffix(const std::filesystem::path& path);

/// Why a file that starts so cannot be decoded, such as "is a WebP image"; empty for JPEG and PNG.
std::string check_image_format(std::string_view head);

/// Decodes a JPEG or PNG file, whatever its suffix, to 1 (grey) or 3 (RGB) channels.
/// Alpha is dropped. It takes the files that Pillow takes. Throws UsageError, naming the file.
Bitmap decode_image(const std::filesystem::path& path, int channels);

/// Of 8-bit grey or RGB. Throws Error.
void write_png(const std::filesystem::path& path, const Bitmap& bitmap);

}  // namespace dtrain::engine
