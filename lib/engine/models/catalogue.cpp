// The models and layers that a job can name, with PyTorch's arguments and defaults.

#include <ATen/ATen.h>

#include "architectures.hpp"
#include "dtrain/engine/models/batch_norm.hpp"
#include "dtrain/engine/models/layers.hpp"

namespace dtrain::engine {
namespace {

using Made = std::shared_ptr<Model>;

constexpr Range kDimension{-8, 8};
constexpr Range kMargin{0, 1 << 15};

Made sequential(const Options& options) {
  auto model = std::make_shared<Sequential>();
  const auto layers = options.sections("layers");
  if (layers.empty()) options.refuse("layers", "a Sequential needs a list of layers");
  bool appended = true;
  for (const Options& item : layers) {
    if (!appended) {  // Memory may be full.
      item.abandon();
      continue;
    }
    const std::string name = item.text("name", "");
    const Made layer = models().make(item);
    appended = item.attempt(
        [&] { model->append(layer ? layer : std::make_shared<Sequential>(), item.where(), name); });
  }
  return model;
}

Made linear(const Options& options) {
  const int64_t inputs = options.integer("in_features", kRequired);
  const int64_t outputs = options.integer("out_features", kRequired);
  return std::make_shared<Linear>(inputs, outputs, options.flag("bias", true));
}

Options::Pair read_padding(const Options& options, const Conv2d::Shape& shape) {
  if (shape.transposed || (options.peek("padding") != "same" && options.peek("padding") != "valid")) {
    return options.pair("padding", {{0, 0}}, kMargin);
  }
  if (options.text("padding", kRequired) == "valid") return {0, 0};
  const Options::Pair reach{shape.dilation[0] * (shape.kernel[0] - 1),
                            shape.dilation[1] * (shape.kernel[1] - 1)};
  if (reach[0] % 2 != 0 || reach[1] % 2 != 0 || shape.stride != Options::Pair{1, 1}) {
    options.refuse("padding", "same needs an odd kernel_size and a stride of 1");
  }
  return {reach[0] / 2, reach[1] / 2};
}

template <bool Transposed>
Made convolution(const Options& options) {
  Conv2d::Shape shape{.inputs = options.integer("in_channels", kRequired),
                      .outputs = options.integer("out_channels", kRequired),
                      .kernel = options.pair("kernel_size", kRequired),
                      .stride = options.pair("stride", {{1, 1}}),
                      .dilation = options.pair("dilation", {{1, 1}}),
                      .groups = options.integer("groups", 1),
                      .has_bias = options.flag("bias", true),
                      .transposed = Transposed};
  shape.padding = read_padding(options, shape);
  if (Transposed) shape.output_padding = options.pair("output_padding", {{0, 0}}, kMargin);
  options.choice("padding_mode", "zeros", {"zeros"});
  return std::make_shared<Conv2d>(shape);
}

std::optional<double> read_momentum(const Options& options) {
  if (!options.is_null("momentum")) return options.number("momentum", 0.1, kFraction);
  options.identify("momentum", "null");
  return std::nullopt;
}

Made batch_norm(const Options& options) {
  return std::make_shared<BatchNorm>(
      BatchNorm::Settings{.features = options.integer("num_features", kRequired, {1, 1 << 24}),
                          .eps = options.number("eps", 1e-5, kPositive),
                          .momentum = read_momentum(options),
                          .affine = options.flag("affine", true),
                          .track_running_stats = options.flag("track_running_stats", true)});
}

Made layer_norm(const Options& options) {
  return std::make_shared<LayerNorm>(options.integers("normalized_shape", kCount, /*required=*/true),
                                     options.number("eps", 1e-5), options.flag("elementwise_affine", true),
                                     options.flag("bias", true));
}

class GroupNorm : public Layer {
 public:
  explicit GroupNorm(const Options& options)
      : groups_(options.integer("num_groups", kRequired)), eps_(options.number("eps", 1e-5)) {
    const int64_t channels = options.integer("num_channels", kRequired);
    if (!options.flag("affine", true)) return;
    weight_ = add_parameter("weight", {channels}, 1);
    bias_ = add_parameter("bias", {channels});
  }

 private:
  Tensor compute(const Tensor& input) override {
    return at::group_norm(input, groups_, weight_, bias_, eps_);
  }

  int64_t groups_;
  double eps_;
  Tensor weight_, bias_;
};

class Embedding : public Layer {
 public:
  explicit Embedding(const Options& options)
      : weight_(add_parameter("weight", {options.integer("num_embeddings", kRequired),
                                         options.integer("embedding_dim", kRequired)})) {
    weight_.detach().normal_();
    if (!options.has("padding_idx")) return;
    const int64_t rows = weight_.size(0);
    const Range range{-static_cast<double>(rows), static_cast<double>(rows - 1)};
    padding_ = (options.integer("padding_idx", kRequired, range) + rows) % rows;
    weight_.detach()[padding_].zero_();
  }

  bool takes_tokens() const override { return true; }

 private:
  Tensor compute(const Tensor& input) override try {
    TORCH_CHECK(!input.is_floating_point(), "tokens are whole numbers; save them as integers");
    return at::embedding(weight_, input, padding_);
  } catch (const c10::IndexError&) {
    throw UsageError(
        "the tokens run from {} to {}, and the Embedding has {}; raise num_embeddings, or check their dtype",
        input.min().item<int64_t>(), input.max().item<int64_t>(), weight_.size(0));
  }

  Tensor weight_;
  int64_t padding_ = -1;
};

class PRelu : public Layer {
 public:
  explicit PRelu(const Options& options)
      : weight_(add_parameter("weight", {options.integer("num_parameters", 1)},
                              options.number("init", 0.25, kAnyNumber))) {}

 private:
  Tensor compute(const Tensor& input) override { return at::prelu(input, weight_); }

  Tensor weight_;
};

template <Tensor (*Body)(const Tensor&)>
Made plain(const Options&) {
  return stateless(Body);
}

Made relu(const Options& options) { return std::make_shared<Relu>(options.flag("inplace", false)); }

Made silu(const Options& options) {
  return stateless([in_place = options.flag("inplace", false)](Tensor input) {
    return in_place ? at::silu_(input) : at::silu(input);
  });
}

Made leaky_relu(const Options& options) {
  return stateless([slope = options.number("negative_slope", 0.01, kAnyNumber),
                    in_place = options.flag("inplace", false)](Tensor input) {
    return in_place ? at::leaky_relu_(input, slope) : at::leaky_relu(input, slope);
  });
}

Made elu(const Options& options) {
  return stateless([alpha = options.number("alpha", 1), in_place = options.flag("inplace", false)](
                       Tensor input) { return in_place ? at::elu_(input, alpha) : at::elu(input, alpha); });
}

Made gelu(const Options& options) {
  return stateless([form = options.choice("approximate", "none", {"none", "tanh"})](const Tensor& input) {
    return at::gelu(input, form);
  });
}

template <bool Logarithm>
Made softmax(const Options& options) {
  return stateless([dim = options.integer("dim", kRequired, kDimension)](const Tensor& input) {
    return Logarithm ? input.log_softmax(dim) : input.softmax(dim);
  });
}

template <Tensor (*Body)(const Tensor&, double, bool), Tensor& (*InPlace)(Tensor&, double, bool)>
Made dropout(const Options& options) {
  return std::make_shared<Function>([chance = options.number("p", 0.5, kFraction),
                                     in_place = options.flag("inplace", false)](Tensor input, bool training) {
    return in_place ? InPlace(input, chance, training) : Body(input, chance, training);
  });
}

struct Window {
  explicit Window(const Options& options)
      : kernel(options.pair("kernel_size", kRequired)),
        stride(options.pair("stride", kernel)),
        padding(options.pair("padding", {{0, 0}}, kMargin)),
        ceil_mode(options.flag("ceil_mode", false)) {}

  Options::Pair kernel, stride, padding;
  bool ceil_mode;
};

Made max_pool(const Options& options) {
  const Window window(options);
  return std::make_shared<MaxPool2d>(MaxPool2d::Shape{window.kernel, window.stride, window.padding,
                                                      options.pair("dilation", {{1, 1}}), window.ceil_mode});
}

Made average_pool(const Options& options) {
  return stateless(
      [window = Window(options), pad = options.flag("count_include_pad", true)](const Tensor& input) {
        return at::avg_pool2d(input, window.kernel, window.stride, window.padding, window.ceil_mode, pad);
      });
}

Made adaptive_average_pool(const Options& options) {
  return stateless([size = options.pair_with_nulls("output_size", {1, kMargin.high})](const Tensor& input) {
    return at::adaptive_avg_pool2d(
        input, {size[0] > 0 ? size[0] : input.size(-2), size[1] > 0 ? size[1] : input.size(-1)});
  });
}

Made flatten(const Options& options) {
  return stateless([first = options.integer("start_dim", 1, kDimension),
                    last = options.integer("end_dim", -1, kDimension)](const Tensor& input) {
    return input.flatten(first, last);
  });
}

Made unflatten(const Options& options) {
  return stateless([dim = options.integer("dim", kRequired, kDimension),
                    sizes = options.integers("unflattened_size", {-1, kCount.high}, /*required=*/true)](
                       const Tensor& input) { return input.unflatten(dim, sizes); });
}

Made pixel_shuffle(const Options& options) {
  return stateless([factor = options.integer("upscale_factor", kRequired, {1, 64})](const Tensor& input) {
    return at::pixel_shuffle(input, factor);
  });
}

Made upsample(const Options& options) {
  const double factor = options.number("scale_factor", kRequired, {0.01, 64});
  const std::string mode = options.choice("mode", "nearest", {"nearest", "bilinear", "bicubic"});
  const bool corners = options.has("align_corners") && options.flag("align_corners", false);
  if (mode == "nearest" && options.has("align_corners")) {
    options.refuse("align_corners", "mode: nearest has no use for it");
  }
  return stateless([factors = std::vector{factor, factor}, mode, corners](const Tensor& input) {
    const at::OptionalIntArrayRef no_size;
    if (mode == "nearest") return at::upsample_nearest2d(input, no_size, factors);
    if (mode == "bilinear") return at::upsample_bilinear2d(input, no_size, corners, factors);
    return at::upsample_bicubic2d(input, no_size, corners, factors);
  });
}

Made identity(const Options&) {
  return stateless([](const Tensor& input) { return input; });
}

}  // namespace

Registry<Model>& models() {
  using Models = Registry<Model>;
  static Models registry{
      {"Sequential", sequential},
      {"ResNet", make_resnet},
      {"VisionTransformer", make_vision_transformer},
      {"Linear", linear},
      {"Conv2d", convolution<false>},
      {"ConvTranspose2d", convolution<true>},
      {"Embedding", Models::construct<Embedding>},
      {"BatchNorm1d", batch_norm},
      {"BatchNorm2d", batch_norm},
      {"GroupNorm", Models::construct<GroupNorm>},
      {"LayerNorm", layer_norm},
      {"ReLU", relu},
      {"SiLU", silu},
      {"LeakyReLU", leaky_relu},
      {"PReLU", Models::construct<PRelu>},
      {"ELU", elu},
      {"GELU", gelu},
      {"Sigmoid", plain<at::sigmoid>},
      {"Tanh", plain<at::tanh>},
      {"Softmax", softmax<false>},
      {"LogSoftmax", softmax<true>},
      {"Dropout", dropout<at::dropout, at::dropout_>},
      {"Dropout2d", dropout<at::feature_dropout, at::feature_dropout_>},
      {"MaxPool2d", max_pool},
      {"AvgPool2d", average_pool},
      {"AdaptiveAvgPool2d", adaptive_average_pool},
      {"PixelShuffle", pixel_shuffle},
      {"Upsample", upsample},
      {"Flatten", flatten},
      {"Unflatten", unflatten},
      {"Identity", identity},
  };
  return registry;
}

}  // namespace dtrain::engine
