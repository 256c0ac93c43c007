#include <png.h>
#include <turbojpeg.h>

#include <csetjmp>

#include "dtrain/common/error.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/engine/data/image.hpp"

namespace dtrain::engine {
namespace {

constexpr int64_t kMaxPixels = int64_t{1} << 27;

Bitmap allocate(int64_t height, int64_t width, int channels) {
  if (height < 1 || width < 1) throw Error("it holds no picture");
  if (height * width > kMaxPixels) {
    throw Error("{} x {} is over the limit of {} pixels", width, height, kMaxPixels);
  }
  return {std::shared_ptr<uint8_t[]>(new uint8_t[height * width * channels]), height, width};
}

uint8_t grey_of(int red, int green, int blue) {
  return (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16;
}

/// Repacks pixels of `given` channels as grey or RGB, in place. Four are inverted CMYK, as JPEG stores it.
void reduce_channels(const Bitmap& bitmap, int given, int wanted) {
  if (given == wanted) return;
  const uint8_t* from = bitmap.pixels.get();
  uint8_t* to = bitmap.pixels.get();
  for (int64_t i = 0; i < bitmap.height * bitmap.width; ++i, from += given, to += wanted) {
    const auto colour = [&](int channel) {
      return given == 4 ? (from[channel] * from[3] + 127) / 255 : from[channel];
    };
    const int red = colour(0);
    const int green = colour(1);
    const int blue = colour(2);
    to[0] = wanted == 1 ? grey_of(red, green, blue) : red;
    if (wanted == 1) continue;
    to[1] = green;
    to[2] = blue;
  }
}

Bitmap decode_jpeg(std::string_view file, int channels) {
  // One for each file, since a decoder keeps the last file's tables and size for a file that lacks them.
  const std::unique_ptr<void, void (*)(tjhandle)> owner(tj3Init(TJINIT_DECOMPRESS), tj3Destroy);
  tjhandle decoder = owner.get();
  const auto check = [&](int status) {
    const std::string_view reason = status == 0 ? "" : tj3GetErrorStr(decoder);
    // Other warnings are about stray bytes and metadata, which leave the pixels whole.
    const bool pixels_lost =
        reason.find("remature end") != std::string::npos || reason.find("bad ") != std::string::npos;
    if (status != 0 && (pixels_lost || tj3GetErrorCode(decoder) == TJERR_FATAL)) throw Error("{}", reason);
  };
  const auto* data = reinterpret_cast<const uint8_t*>(file.data());
  check(tj3DecompressHeader(decoder, data, file.size()));
  const int space = tj3Get(decoder, TJPARAM_COLORSPACE);
  const bool ink = space == TJCS_CMYK || space == TJCS_YCCK;
  const int plain_format = channels == 1 ? TJPF_GRAY : TJPF_RGB;
  const int given = ink ? 4 : channels;
  Bitmap bitmap = allocate(tj3Get(decoder, TJPARAM_JPEGHEIGHT), tj3Get(decoder, TJPARAM_JPEGWIDTH), given);
  check(tj3Decompress8(decoder, data, file.size(), bitmap.pixels.get(), 0, ink ? TJPF_CMYK : plain_format));
  reduce_channels(bitmap, given, channels);
  return bitmap;
}

// libpng's one-call reader would apply gamma and blend alpha, which Pillow and torchvision do not.
class PngReader {
 public:
  explicit PngReader(std::string_view file) : unread_(file) {}
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }

  Bitmap read(int channels) {
    if (setjmp(png_jmpbuf(png_)) != 0) throw Error("{}", failure_);  // NOLINT(modernize-avoid-setjmp-longjmp)
    png_set_read_fn(png_, this, supply);
    png_read_info(png_, info_);
    png_set_expand(png_);
    png_set_scale_16(png_);
    png_set_strip_alpha(png_);
    if (channels == 3) png_set_gray_to_rgb(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    const int given = png_get_channels(png_, info_);
    bitmap_ = allocate(png_get_image_height(png_, info_), png_get_image_width(png_, info_), given);
    for (int64_t row = 0; row < passes * bitmap_.height; ++row) {
      png_read_row(png_, bitmap_.pixels.get() + row % bitmap_.height * bitmap_.width * given, nullptr);
    }
    reduce_channels(bitmap_, given, channels);
    return bitmap_;
  }

 private:
  static void supply(png_structp png, png_bytep output, size_t count) {
    std::string_view& unread = static_cast<PngReader*>(png_get_io_ptr(png))->unread_;
    if (count > unread.size()) png_error(png, "the file is truncated");
    unread.remove_prefix(unread.copy(reinterpret_cast<char*>(output), count));
  }

  static void fail(png_structp png, const char* reason) {
    static_cast<PngReader*>(png_get_error_ptr(png))->failure_ = reason;
    png_longjmp(png, 1);
  }

  std::string_view unread_;
  std::string failure_;
  Bitmap bitmap_;
  png_structp png_ =
      png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail, [](png_structp, const char*) {});
  png_infop info_ = png_create_info_struct(png_);
};

}  // namespace

Bitmap decode_image(const std::filesystem::path& path, int channels) {
  const auto file = read_file(path, 4 * kMaxPixels);
  if (!file) throw Error("cannot read {}: {}", path.native(), error_text());
  try {
    if (file->starts_with("\xff\xd8")) return decode_jpeg(*file, channels);
    if (file->starts_with("\x89PNG")) return PngReader(*file).read(channels);
    throw Error("it is neither JPEG nor PNG");
  } catch (const Error& error) {
    throw UsageError("cannot decode {}: {}; replace or remove it", path.native(), error.what());
  }
}

}  // namespace dtrain::engine
