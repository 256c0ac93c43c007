// With * for the elementwise product, a 4x4 tile of the output is A'[(G w G') * (B' x B)]A, where x is the
// 6x6 patch of the input around it. Summed over the channels, the product is one of matrices at each of 36
// points.

#include "winograd.hpp"

#include <array>
#include <cstring>

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>

#include "blas.hpp"

namespace dtrain::engine::kernels::winograd {
namespace {

using at::Tensor;

constexpr int64_t kTaps = 3, kTile = 4, kPatch = kTile + kTaps - 1, kPoints = kPatch * kPatch;
/// Tiles that are transformed at once: enough for a fast product, and few enough to stay in cache.
constexpr int64_t kChunk = 128;

/// Neighbouring channels, which are transformed alike.
using Lanes [[gnu::vector_size(16), gnu::may_alias]] = float;
constexpr int64_t kLanes = sizeof(Lanes) / sizeof(float);

template <size_t kRows, size_t kColumns>
using Matrix = std::array<std::array<float, kColumns>, kRows>;

/// The polynomials are evaluated here and at infinity. These round a third as much as the usual 0, ±1 and ±2.
constexpr std::array<double, kPatch - 1> kRoots{0, 0.625, -0.625, 1.5, -1.5};

/// A for tiles and, `divided` as Lagrange's interpolation needs, G for weights.
template <size_t kTerms>
consteval Matrix<kPatch, kTerms> evaluation(bool divided) {
  Matrix<kPatch, kTerms> matrix{};
  for (size_t row = 0; row < kRoots.size(); ++row) {
    double value = 1;
    for (const double other : kRoots) value /= divided && other != kRoots[row] ? kRoots[row] - other : 1;
    for (float& entry : matrix[row]) entry = static_cast<float>(std::exchange(value, value * kRoots[row]));
  }
  matrix.back().back() = 1;
  return matrix;
}

/// B': each row has the coefficients of the polynomial that is zero at all roots but the row's own.
consteval Matrix<kPatch, kPatch> interpolation() {
  Matrix<kPatch, kPatch> matrix{};
  for (size_t row = 0; row < kPatch; ++row) {
    auto& terms = matrix[row] = {1};
    for (size_t root = 0; root < kRoots.size(); ++root) {
      for (size_t i = kPatch; root != row && i-- > 0;) {
        terms[i] = static_cast<float>((i > 0 ? terms[i - 1] : 0) - kRoots[root] * terms[i]);
      }
    }
  }
  return matrix;
}

template <size_t kRows, size_t kColumns>
consteval Matrix<kColumns, kRows> transposed(const Matrix<kRows, kColumns>& matrix) {
  Matrix<kColumns, kRows> result{};
  for (size_t i = 0; i < kRows * kColumns; ++i) {
    result[i % kColumns][i / kColumns] = matrix[i / kColumns][i % kColumns];
  }
  return result;
}

constexpr auto kOfTile = evaluation<kTile>(false);
constexpr auto kOfWeight = evaluation<kTaps>(true);
constexpr auto kOfPatch = interpolation();
constexpr auto kToTile = transposed(kOfTile);
constexpr auto kToWeight = transposed(kOfWeight);

/// to = M from, where each row is `width` long. Unrolled, M's zeros cost nothing.
template <const auto& kMatrix>
void combine_rows(const Lanes* __restrict from, Lanes* __restrict to, int64_t width) {
  for (int64_t i = 0; i < width; ++i) {
#pragma GCC unroll 6
    for (size_t row = 0; row < kMatrix.size(); ++row) {
      Lanes sum = -Lanes{};  // Unlike 0, -0 is nothing to add.
#pragma GCC unroll 6
      for (size_t column = 0; column < kMatrix[0].size(); ++column) {
        if (kMatrix[row][column] != 0) sum += kMatrix[row][column] * from[column * width + i];
      }
      to[row * width + i] = sum;
    }
  }
}

/// A thread's room for transforming squares of [row, column, channel], one at a time.
class Square {
 public:
  explicit Square(int64_t channels) : channels_(channels), room_(2 * kPoints * channels) {}

  float* data() { return room_.data(); }

  /// to = M from M'. Either may be data().
  template <const auto& kMatrix>
  void transform(const float* from, float* to) {
    const auto rows = std::ssize(kMatrix);
    const auto columns = std::ssize(kMatrix[0]);
    const auto width = channels_ / kLanes;
    auto* half = reinterpret_cast<Lanes*>(data() + kPoints * channels_);
    combine_rows<kMatrix>(reinterpret_cast<const Lanes*>(from), half, columns * width);
    for (int64_t row = 0; row < rows; ++row) {
      combine_rows<kMatrix>(half + row * columns * width, reinterpret_cast<Lanes*>(to) + row * rows * width,
                            width);
    }
  }

 private:
  int64_t channels_;
  std::vector<float> room_;
};

int64_t tiles_along(int64_t side) { return (side + kTile - 1) / kTile; }
int64_t tiles_in(const Tensor& image) {
  return image.size(0) * tiles_along(image.size(2)) * tiles_along(image.size(3));
}

/// Calls visit(in the image, in the square, bytes) for each row that the image has of the square of `side`
/// around a tile. Returns whether it has the whole square.
bool for_each_row(const Tensor& image, int64_t tile, int64_t side, float* square, auto visit) {
  const int64_t channels = image.size(1);
  const int64_t height = image.size(2);
  const int64_t width = image.size(3);
  const int64_t across = tiles_along(width);
  const int64_t down = tiles_along(height);
  const int64_t margin = (side - kTile) / 2;
  const int64_t top = tile / across % down * kTile - margin;
  const int64_t left = tile % across * kTile - margin;
  const int64_t first = std::max<int64_t>(left, 0);
  const int64_t length = std::min(left + side, width) - first;
  float* sample = static_cast<float*>(image.data_ptr()) + tile / (across * down) * height * width * channels;
  for (int64_t y = std::max<int64_t>(top, 0); y < std::min(top + side, height); ++y) {
    visit(sample + (y * width + first) * channels, square + ((y - top) * side + first - left) * channels,
          length * channels * sizeof(float));
  }
  return length == side && top >= 0 && top + side <= height;
}

/// With a line to spare, or a point's rows would compete for a few sets of the cache.
int64_t pitch_of(int64_t channels) { return kPoints * channels + 16; }

/// As [tile or filter, point, channel].
Tensor new_transforms(int64_t count, int64_t channels) {
  return at::empty_strided({count, kPoints, channels}, {pitch_of(channels), channels, 1}, at::kFloat);
}

Tensor by_point(const Tensor& transforms) { return transforms.transpose(0, 1); }

template <const auto& kMatrix>
Tensor transform_tiles(const Tensor& image, int64_t first, int64_t count) {
  const int64_t channels = image.size(1);
  const int64_t side = std::ssize(kMatrix[0]);
  Tensor result = new_transforms(count, channels);
  in_parallel(count, [&, to = result.mutable_data_ptr<float>()](int64_t begin, int64_t end) {
    Square square(channels);
    for (int64_t i = begin; i < end; ++i) {
      if (!for_each_row(image, first + i, side, square.data(), [](float*, float*, size_t) {})) {
        std::fill_n(square.data(), side * side * channels, 0);
      }
      for_each_row(image, first + i, side, square.data(),
                   [](const float* pixels, float* row, size_t bytes) { std::memcpy(row, pixels, bytes); });
      square.transform<kMatrix>(square.data(), to + i * pitch_of(channels));
    }
  });
  return result;
}

void store_tiles(const Tensor& transforms, const Tensor& image, int64_t first) {
  const int64_t channels = image.size(1);
  in_parallel(transforms.size(0), [&, from = transforms.const_data_ptr<float>()](int64_t begin, int64_t end) {
    Square square(channels);
    for (int64_t i = begin; i < end; ++i) {
      square.transform<kToTile>(from + i * pitch_of(channels), square.data());
      for_each_row(image, first + i, kTile, square.data(),
                   [](float* pixels, const float* row, size_t bytes) { std::memcpy(pixels, row, bytes); });
    }
  });
}

/// Calls visit(in the weight, in the square) for each number of one filter.
void for_each_tap(const Tensor& weight, int64_t filter, bool flipped, float* square, auto visit) {
  const int64_t channels = weight.size(1);
  const int64_t pitch = weight.stride(1);
  for (int64_t place = 0; place < kTaps * kTaps; ++place, square += channels) {
    const int64_t tap = flipped ? kTaps * kTaps - 1 - place : place;
    float* values = static_cast<float*>(weight.data_ptr()) + filter * weight.stride(0) +
                    tap / kTaps * weight.stride(2) + tap % kTaps * weight.stride(3);
    for (int64_t channel = 0; channel < channels; ++channel) visit(values[channel * pitch], square[channel]);
  }
}

Tensor transform_weight(const Tensor& weight, bool flipped) {
  const int64_t channels = weight.size(1);
  Tensor result = new_transforms(weight.size(0), channels);
  in_parallel(weight.size(0), [&, to = result.mutable_data_ptr<float>()](int64_t begin, int64_t end) {
    Square square(channels);
    for (int64_t i = begin; i < end; ++i) {
      for_each_tap(weight, i, flipped, square.data(), [](float value, float& place) { place = value; });
      square.transform<kOfWeight>(square.data(), to + i * pitch_of(channels));
    }
  });
  return result;
}

/// Calls visit(first, count) for chunks of the image's tiles that are nearly equal.
void for_each_chunk(const Tensor& image, auto visit) {
  const int64_t tiles = tiles_in(image);
  const int64_t chunks = (tiles + kChunk - 1) / kChunk;
  for (int64_t i = 0; i < chunks; ++i) {
    visit(tiles * i / chunks, tiles * (i + 1) / chunks - tiles * i / chunks);
  }
}

/// `filters` are transformed, as [point, channel in, channel out].
Tensor apply(const Tensor& image, const Tensor& filters) {
  const int64_t channels = filters.size(2);
  Tensor output = at::empty({image.size(0), channels, image.size(2), image.size(3)}, at::kFloat,
                            at::MemoryFormat::ChannelsLast);
  for_each_chunk(image, [&](int64_t first, int64_t count) {
    const Tensor products = new_transforms(count, channels);
    sgemm(by_point(transform_tiles<kOfPatch>(image, first, count)), filters, by_point(products));
    store_tiles(products, output, first);
  });
  return output;
}

}  // namespace

bool covers(const Tensor& input, const Tensor& weight, at::IntArrayRef stride, at::IntArrayRef padding) {
  const auto is_one = [](int64_t value) { return value == 1; };
  const auto is_plain = [](const Tensor& tensor) {
    return tensor.dim() == 4 && tensor.scalar_type() == at::kFloat && tensor.is_cpu() &&
           tensor.layout() == at::kStrided && !tensor.is_neg() && !tensor._is_zerotensor();
  };
  if (!has_fast_sgemm() || !is_plain(input) || !is_plain(weight) || weight.size(1) != input.size(1) ||
      weight.size(2) != kTaps || weight.size(3) != kTaps || !std::ranges::all_of(stride, is_one) ||
      !std::ranges::all_of(padding, is_one)) {
    return false;
  }
  // The transforms of tiles are paid for by many channels, and those of weights by many tiles, mostly full.
  const int64_t tiles = tiles_in(input);
  const int64_t inputs = weight.size(1);
  const int64_t outputs = weight.size(0);
  return inputs % kLanes == 0 && outputs % kLanes == 0 && std::min(inputs, outputs) >= 32 && tiles >= 32 &&
         tiles * inputs * outputs >= 1 << 19 && 3 * input.numel() >= 2 * tiles * kTile * kTile * inputs;
}

Tensor convolve(const Tensor& input, const Tensor& weight, const Tensor& bias) {
  const Tensor output = apply(input, by_point(transform_weight(weight, /*flipped=*/false)).mT());
  return bias.defined() ? output.add_(bias.reshape({-1, 1, 1})) : output;
}

Tensor input_gradient(const Tensor& outgoing, const Tensor& weight) {
  return apply(outgoing, by_point(transform_weight(weight, /*flipped=*/true)));
}

Tensor weight_gradient(const Tensor& outgoing, const Tensor& input, const Tensor& weight) {
  const int64_t channels = weight.size(1);
  const Tensor sums = new_transforms(weight.size(0), channels);
  for_each_chunk(input, [&](int64_t first, int64_t count) {
    sgemm(by_point(transform_tiles<kOfTile>(outgoing, first, count)).mT(),
          by_point(transform_tiles<kOfPatch>(input, first, count)), by_point(sums), first == 0 ? 0 : 1);
  });
  Tensor gradient = at::empty_like(weight);
  in_parallel(weight.size(0), [&, from = sums.const_data_ptr<float>()](int64_t begin, int64_t end) {
    Square square(channels);
    for (int64_t i = begin; i < end; ++i) {
      square.transform<kToWeight>(from + i * pitch_of(channels), square.data());
      for_each_tap(gradient, i, false, square.data(), [](float& place, float value) { place = value; });
    }
  });
  return gradient;
}

}  // namespace dtrain::engine::kernels::winograd
