#include "dtrain/engine/data/image_codec.hpp"

#include <jpeglib.h>
#include <png.h>

#include <array>
#include <csetjmp>
#include <cstdio>

#include "dtrain/common/error.hpp"
#include "dtrain/common/text.hpp"

namespace dtrain::engine {
namespace {

constexpr int64_t kMaxPixels = int64_t{1} << 27;
constexpr std::string_view kJpegMark = "\xff\xd8";

Bitmap allocate(int64_t height, int64_t width, int channels, bool deep = false) {
  if (height < 1 || width < 1) throw Error("it holds no picture");
  if (height * width > kMaxPixels) {
    throw Error("{} x {} is over the limit of {} pixels", width, height, kMaxPixels);
  }
  const int64_t size = height * width * channels * (deep ? 2 : 1);
  return {std::shared_ptr<uint8_t[]>(new uint8_t[size]), height, width, channels, deep};
}

uint32_t grey_of(uint32_t red, uint32_t green, uint32_t blue) {
  return (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16;
}

/// Repacks the pixels as grey or RGB, in place. Four channels are inverted CMYK, as JPEG stores it.
template <typename Value>
void reduce_channels(Bitmap& bitmap, int wanted) {
  const int given = std::exchange(bitmap.channels, wanted);
  if (given == wanted) return;
  auto* to = reinterpret_cast<Value*>(bitmap.pixels.get());
  const Value* from = to;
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

// TurboJPEG's one-call reader keeps only one warning, so a harmless flaw would hide that the file is cut.
// Here, as in Pillow, no warning counts, and a file is cut if it ends before its last row.
class JpegReader {
 public:
  explicit JpegReader(std::string_view file) : file_(file) {
    decoder_.err = jpeg_std_error(&errors_);
    decoder_.client_data = this;
    errors_.error_exit = fail;
    errors_.emit_message = [](j_common_ptr, int) {};
  }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&decoder_); }

  Bitmap read(int channels) {
    if (setjmp(escape_) != 0) throw Error("{}", failure_.data());  // NOLINT(modernize-avoid-setjmp-longjmp)
    jpeg_create_decompress(&decoder_);
    jpeg_mem_src(&decoder_, reinterpret_cast<const uint8_t*>(file_.data()), file_.size());
    decoder_.src->fill_input_buffer = run_out;
    jpeg_read_header(&decoder_, /*require_image=*/FALSE);
    const bool ink = decoder_.jpeg_color_space == JCS_CMYK || decoder_.jpeg_color_space == JCS_YCCK;
    const bool grey = channels == 1 || (channels == kStoredChannels && decoder_.num_components == 1);
    const J_COLOR_SPACE plain = grey ? JCS_GRAYSCALE : JCS_RGB;
    decoder_.out_color_space = ink ? JCS_CMYK : plain;
    const int plain_channels = grey ? 1 : 3;
    bitmap_ = allocate(decoder_.image_height, decoder_.image_width, ink ? 4 : plain_channels);
    rows_.resize(bitmap_.height);
    for (size_t row = 0; row < rows_.size(); ++row) {
      rows_[row] = &bitmap_.pixels[row * bitmap_.width * bitmap_.channels];
    }
    jpeg_start_decompress(&decoder_);
    for (JDIMENSION done = 0; done < rows_.size();) {
      done += jpeg_read_scanlines(&decoder_, &rows_[done], rows_.size() - done);
    }
    reduce_channels<uint8_t>(bitmap_, grey ? 1 : 3);
    return bitmap_;
  }

 private:
  static void fail(j_common_ptr decoder) {
    auto& reader = *static_cast<JpegReader*>(decoder->client_data);
    decoder->err->format_message(decoder, reader.failure_.data());
    std::longjmp(reader.escape_, 1);  // NOLINT(modernize-avoid-setjmp-longjmp)
  }

  static boolean run_out(j_decompress_ptr decoder) {
    auto& reader = *static_cast<JpegReader*>(decoder->client_data);
    std::string_view("the file is truncated").copy(reader.failure_.data(), reader.failure_.size());
    std::longjmp(reader.escape_, 1);  // NOLINT(modernize-avoid-setjmp-longjmp)
  }

  std::string_view file_;
  jpeg_decompress_struct decoder_{};
  jpeg_error_mgr errors_{};
  std::jmp_buf escape_{};
  std::array<char, JMSG_LENGTH_MAX> failure_{};
  Bitmap bitmap_;
  std::vector<uint8_t*> rows_;
};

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
    const bool indexed = png_get_color_type(png_, info_) == PNG_COLOR_TYPE_PALETTE;
    channels == kStoredChannels ? png_set_packing(png_) : png_set_expand(png_);
    png_set_swap(png_);
    png_set_strip_alpha(png_);
    if (channels == 3) png_set_gray_to_rgb(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    bitmap_ = allocate(png_get_image_height(png_, info_), png_get_image_width(png_, info_),
                       png_get_channels(png_, info_), png_get_bit_depth(png_, info_) == 16);
    for (int64_t row = 0; row < passes * bitmap_.height; ++row) {
      png_read_row(png_, bitmap_.pixels.get() + row % bitmap_.height * png_get_rowbytes(png_, info_),
                   nullptr);
    }
    bitmap_.indexed = indexed;
    if (channels == kStoredChannels) return bitmap_;
    bitmap_.deep ? reduce_channels<uint16_t>(bitmap_, channels) : reduce_channels<uint8_t>(bitmap_, channels);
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

bool has_image_suffix(const std::filesystem::path& path) {
  const std::string suffix = to_lower(path.extension().native());
  return suffix == ".jpg" || suffix == ".jpeg" || suffix == ".png";
}

std::string check_image_format(std::string_view head) {
  struct Format {
    size_t offset;
    std::string_view mark, name;
  };
  constexpr auto kOthers = std::to_array<Format>({{8, "WEBP", "a WebP image"},
                                                  {0, "BM", "a BMP image"},
                                                  {0, "GIF8", "a GIF image"},
                                                  {0, "II*", "a TIFF image"},
                                                  {4, "ftyp", "an AVIF or HEIC image"},
                                                  {0, "<", "a web page"},
                                                  {0, "version https", "a Git LFS pointer"}});
  if (head.starts_with(kJpegMark) || head.starts_with("\x89PNG")) return "";
  for (const auto& [offset, mark, name] : kOthers) {
    if (head.size() > offset && head.substr(offset).starts_with(mark)) {
      return fmt::format("is {}, not JPEG or PNG", name);
    }
  }
  return head.empty() ? "is empty" : "is neither JPEG nor PNG";
}

Bitmap decode_image(std::string_view file, int channels) {
  if (const std::string problem = check_image_format(file); !problem.empty()) throw Error("it {}", problem);
  return file.starts_with(kJpegMark) ? JpegReader(file).read(channels) : PngReader(file).read(channels);
}

void write_png(const std::filesystem::path& path, const Bitmap& bitmap) {
  png_image image{
      .version = PNG_IMAGE_VERSION,
      .width = static_cast<png_uint_32>(bitmap.width),
      .height = static_cast<png_uint_32>(bitmap.height),
      .format = static_cast<png_uint_32>(bitmap.channels == 1 ? PNG_FORMAT_GRAY : PNG_FORMAT_RGB)};
  if (png_image_write_to_file(&image, path.c_str(), 0, bitmap.pixels.get(), 0, nullptr) == 0) {
    throw Error("cannot write {}: {}", path.native(), image.message);
  }
}

}  // namespace dtrain::engine
