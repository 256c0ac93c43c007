#include "dtrain/engine/kernels/kernels.hpp"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include "catch.hpp"
#include "dtrain/engine/core/random.hpp"
#include "dtrain/engine/kernels/overrides.hpp"

namespace dtrain::engine {
namespace {

using at::Tensor;

Tensor leaf(at::IntArrayRef shape) {
  const Tensor values = at::randn(shape);
  return (shape.size() == 4 ? values.contiguous(at::MemoryFormat::ChannelsLast) : values).requires_grad_();
}

/// The largest difference in the results or in any gradient, relative to the largest value there.
double difference(const std::optional<Tensor>& ours, const Tensor& theirs, std::vector<Tensor> leaves) {
  if (!ours) SKIP("this build has no oneDNN");
  std::erase_if(leaves, [](const Tensor& tensor) { return !tensor.defined(); });
  const Tensor seed = at::randn(theirs.sizes());
  std::array results{torch::autograd::grad({*ours}, leaves, {seed}),
                     torch::autograd::grad({theirs}, leaves, {seed})};
  results[0].push_back(*ours);
  results[1].push_back(theirs);
  double largest = 0;
  for (size_t i = 0; i < results[0].size(); ++i) {
    const Tensor relative = (results[0][i] - results[1][i]).abs().max() / (1 + results[1][i].abs().max());
    largest = std::max(largest, relative.nan_to_num(1).item<double>());
  }
  return largest;
}

TEST_CASE("the oneDNN operators equal LibTorch's, sides of 1 included") {
  at::manual_seed(0);
  Random random(Purpose::kUser, {4});
  const auto up_to = [&](int64_t most) { return random.below(3) == 0 ? 1 : 1 + random.below(most); };
  for (int trial = 0; trial < 60; ++trial) {
    const int64_t inputs = up_to(40);
    const int64_t outputs = up_to(40);
    kernels::Window window{.size = {up_to(4), up_to(4)}, .stride = {up_to(3), up_to(3)}};
    window.padding = {random.below(window.size[0] / 2 + 1), random.below(window.size[1] / 2 + 1)};
    const auto& [size, stride, padding] = window;
    const Tensor image = leaf({up_to(5), inputs, size[0] - 1 + up_to(9), size[1] - 1 + up_to(9)});
    const Tensor bias = trial % 2 == 0 ? leaf({outputs}) : Tensor();
    CAPTURE(trial, image.sizes(), outputs, size, stride, padding);

    const Tensor filter = leaf({outputs, inputs, size[0], size[1]});
    CHECK(difference(kernels::conv2d(image, filter, bias, window),
                     at::conv2d(image, filter, bias, stride, padding), {image, filter, bias}) < 1e-4);
    CHECK(difference(kernels::max_pool2d(image, window), at::max_pool2d(image, size, stride, padding),
                     {image}) < 1e-4);

    const Tensor matrix = leaf({outputs, image.size(3)});
    CHECK(difference(kernels::linear(image, matrix, bias), at::linear(image, matrix, bias),
                     {image, matrix, bias}) < 1e-4);

    const Tensor packed = leaf({up_to(3), up_to(20), 3, up_to(4), up_to(20)});
    const auto heads = packed.permute({2, 0, 3, 1, 4}).unbind();
    CHECK(difference(kernels::self_attention(packed),
                     at::scaled_dot_product_attention(heads[0], heads[1], heads[2]).transpose(1, 2),
                     {packed}) < 1e-4);

    if (image.numel() < 4 * inputs) continue;
    const Tensor scale = leaf({inputs});
    const Tensor shift = leaf({inputs});
    const bool rectify = trial % 2 == 0;
    const Tensor expected = at::batch_norm(image.contiguous(), scale, shift, {}, {}, true, 0, 1e-3, false);
    CHECK(difference(kernels::batch_norm2d(image, scale, shift, 1e-3, rectify)->output,
                     rectify ? expected.relu() : expected, {image, scale, shift}) < 1e-4);
  }
}

/// Compares `operation` with the engine's kernels in LibTorch's place, and without. Returns whether their
/// bits differ, as they do if a kernel took it.
bool agrees_in_other_bits(const std::function<Tensor()>& operation, const std::vector<Tensor>& leaves) {
  const Tensor seed = at::randn_like(operation().detach());
  const auto results = [&](const std::shared_ptr<void>& /*overrides*/) {
    const Tensor output = operation();
    std::vector<Tensor> all = torch::autograd::grad({output}, leaves, {seed});
    all.push_back(output.detach());
    return all;
  };
  const auto theirs = results(nullptr);
  const auto ours = results(kernels::override_operators());
  for (const auto& [one, other] : std::views::zip(ours, theirs)) {
    CHECK((one - other).abs().max().item<float>() < 2e-5 * other.abs().max().item<float>());
  }
  CHECK(ours.back().strides() == theirs.back().strides());
  return !ours.back().equal(theirs.back());
}

TEST_CASE("the kernels that stand in for LibTorch's equal them, in any layout and on any threads") {
  if (!kernels::override_operators()) SKIP("this build has no oneDNN, or this CPU no AVX2");
  at::manual_seed(0);
  Random random(Purpose::kUser, {5});
  const auto restore =
      c10::make_scope_exit([before = at::get_num_threads()] { at::set_num_threads(before); });
  for (int trial = 0; trial < 8; ++trial) {
    at::set_num_threads(1 + trial / 4);
    const int64_t inputs = 48 + 4 * random.below(6);
    const int64_t outputs = 48 + 4 * random.below(6);
    const Tensor image = leaf({7, inputs, 21 + random.below(4), 21 + random.below(8)});
    const Tensor filter = leaf({outputs, inputs, 3, 3});
    const Tensor bias = leaf({outputs});
    CAPTURE(trial, image.sizes(), outputs);
    const auto convolve = [&] {
      return at::conv2d(trial % 2 == 0 ? image : image.contiguous(),
                        trial % 4 < 2 ? filter : filter.contiguous(), bias, 1, 1);
    };
    CHECK(agrees_in_other_bits(convolve, {image, filter, bias}));
    CHECK(difference(kernels::conv2d(image, filter, bias, {{3, 3}, {1, 1}, {1, 1}}), convolve(),
                     {image, filter, bias}) < 2e-5);

    const Tensor left = leaf({3, 170, 170});
    const Tensor right = leaf({3, 170, 170});
    const auto part = [&](const Tensor& whole, bool transposed, int64_t rows, int64_t columns) {
      return (transposed ? whole.mT() : whole).narrow(1, 1, rows).narrow(2, 2, columns);
    };
    const auto stacks = [&] {
      return std::pair(part(left, trial % 2 == 0, 150, 160), part(right, trial % 4 < 2, 160, outputs));
    };
    agrees_in_other_bits([&] { return at::bmm(stacks().first, stacks().second); }, {left, right});
    agrees_in_other_bits([&] { return at::addmm(bias, stacks().first[1], stacks().second[2]); },
                         {left, right, bias});
    CHECK(difference(kernels::linear(left, right[0], left[0][0]), at::linear(left, right[0], left[0][0]),
                     {left, right}) < 2e-5);
  }
}

TEST_CASE("a dropout mask follows from the generator, and keeps its share in every part") {
  const auto overrides = kernels::override_operators();
  const auto mask = [] { return at::empty({40, 5000}).bernoulli_(0.9); };
  at::manual_seed(1);
  const Tensor first = mask();
  const Tensor second = mask();
  at::manual_seed(1);
  CHECK(mask().equal(first));
  CHECK((first.mean(1) - 0.9).abs().max().item<float>() < 0.02);
  CHECK(std::abs((first * second).mean().item<float>() - 0.81) < 0.005);
  CHECK(std::abs((first.flatten() * first.flatten().roll(4096)).mean().item<float>() - 0.81) < 0.005);
}

TEST_CASE("a NaN is left to LibTorch, which passes it on") {
  const Tensor image = at::ones({2, 1, 2, 2});
  image[1][0][1][0] = NAN;
  CHECK_FALSE(kernels::max_pool2d(image, {.size = {2, 2}, .stride = {2, 2}, .padding = {0, 0}}));
  CHECK_FALSE(kernels::batch_norm2d(image, at::ones({1}), at::ones({1}), 1e-5, /*rectify=*/true));
}

}  // namespace
}  // namespace dtrain::engine
