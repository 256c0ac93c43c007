#include <ATen/ATen.h>

#include "architectures.hpp"
#include "dtrain/engine/kernels/kernels.hpp"
#include "dtrain/engine/models/layers.hpp"

namespace dtrain::engine {
namespace {

struct TransformerShape {
  int64_t width, heads, hidden;
  bool qkv_bias;
  double attention_dropout, projection_dropout;
};

constexpr double kTransformerEps = 1e-6;

std::shared_ptr<Linear> transformer_linear(int64_t inputs, int64_t outputs, bool has_bias = true) {
  auto layer = std::make_shared<Linear>(inputs, outputs, has_bias);
  layer->weight.detach().normal_(0, 0.02);
  if (has_bias) layer->bias.detach().zero_();
  return layer;
}

std::shared_ptr<Layer> transformer_norm(int64_t width) {
  return std::make_shared<LayerNorm>(std::vector{width}, kTransformerEps);
}

std::shared_ptr<Layer> dropout(double chance) {
  return std::make_shared<Function>(
      [chance](const Tensor& input, bool training) { return at::dropout(input, chance, training); });
}

class Attention : public Layer {
 public:
  explicit Attention(const TransformerShape& shape)
      : shape_(shape),
        qkv_(register_module("qkv", transformer_linear(shape.width, 3 * shape.width, shape.qkv_bias))),
        projection_(register_module("proj", transformer_linear(shape.width, shape.width))) {}

 private:
  Tensor compute(const Tensor& input) override {
    const Tensor mixed = attend(qkv_->run(input).unflatten(2, {3, shape_.heads, -1}));
    return at::dropout(projection_->run(mixed.flatten(2)), shape_.projection_dropout, is_training());
  }

  Tensor attend(const Tensor& packed) const {
    const double dropout = is_training() ? shape_.attention_dropout : 0;
    if (auto mixed = dropout == 0 ? kernels::self_attention(packed) : std::nullopt) return *mixed;
    const auto parts = packed.permute({2, 0, 3, 1, 4}).unbind();
    return at::scaled_dot_product_attention(parts[0], parts[1], parts[2], std::nullopt, dropout)
        .transpose(1, 2);
  }

  TransformerShape shape_;
  std::shared_ptr<Layer> qkv_, projection_;
};

class TransformerBlock : public Layer {
 public:
  explicit TransformerBlock(const TransformerShape& shape)
      : norm1_(register_module("norm1", transformer_norm(shape.width))),
        attention_(register_module("attn", std::make_shared<Attention>(shape))),
        norm2_(register_module("norm2", transformer_norm(shape.width))),
        mlp_(register_module("mlp", std::make_shared<Sequential>())) {
    mlp_->append(transformer_linear(shape.width, shape.hidden), "", "fc1");
    mlp_->append(stateless([](const Tensor& input) { return at::gelu(input); }), "", "act");
    mlp_->append(dropout(shape.projection_dropout), "", "drop1");
    mlp_->append(transformer_linear(shape.hidden, shape.width), "", "fc2");
    mlp_->append(dropout(shape.projection_dropout), "", "drop2");
  }

 private:
  Tensor compute(const Tensor& input) override {
    const Tensor attended = input + attention_->run(norm1_->run(input));
    return attended + (*mlp_)(norm2_->run(attended)).tensor();
  }

  std::shared_ptr<Layer> norm1_, attention_, norm2_;
  std::shared_ptr<Sequential> mlp_;
};

class VisionTransformer : public Layer {
 public:
  explicit VisionTransformer(const Options& options)
      : image_(options.pair("img_size", {{224, 224}}, {1, 1 << 15})),
        head_dropout_(options.number("drop_rate", 0, kFraction)) {
    const TransformerShape shape = read_shape(options);
    const Options::Pair patch = options.pair("patch_size", {{16, 16}});
    const int64_t tokens = 1 + (image_[0] / patch[0]) * (image_[1] / patch[1]);
    class_token_ = add_parameter("cls_token", {1, 1, shape.width});
    class_token_.detach().normal_(0, 1e-6);
    positions_ = add_parameter("pos_embed", {1, tokens, shape.width});
    positions_.detach().normal_(0, 0.02);

    const Conv2d::Shape cut{options.integer("in_chans", 3), shape.width, /*kernel=*/patch, /*stride=*/patch};
    patches_ = register_module("patch_embed", std::make_shared<Sequential>());
    patches_->append(std::make_shared<Conv2d>(cut), "", "proj");
    patches_->append(stateless([](const Tensor& grid) { return grid.flatten(2).transpose(1, 2); }), "",
                     "flatten");
    blocks_ = register_module("blocks", std::make_shared<Sequential>());
    const int64_t depth = options.integer("depth", 12, {1, 1000});
    for (int64_t i = 0; i < depth; ++i) blocks_->append(std::make_shared<TransformerBlock>(shape));
    norm_ = register_module("norm", transformer_norm(shape.width));
    head_ = register_module("head", transformer_linear(shape.width, options.integer("num_classes", 1000)));
  }

 private:
  static TransformerShape read_shape(const Options& options) {
    const int64_t width = options.integer("embed_dim", 768);
    const int64_t heads = options.integer("num_heads", 12);
    if (width % heads != 0) options.refuse("num_heads", fmt::format("it must divide embed_dim, {}", width));
    return {.width = width,
            .heads = heads,
            .hidden = static_cast<int64_t>(static_cast<double>(width) *
                                           options.number("mlp_ratio", 4, {0.01, 100})),
            .qkv_bias = options.flag("qkv_bias", true),
            .attention_dropout = options.number("attn_drop_rate", 0, kFraction),
            .projection_dropout = options.number("proj_drop_rate", 0, kFraction)};
  }

  Tensor compute(const Tensor& input) override {
    TORCH_CHECK(input.dim() == 4 && input.sizes().slice(2).equals(image_), "img_size is ",
                at::IntArrayRef(image_));
    const Tensor tokens =
        at::cat({class_token_.expand({input.size(0), -1, -1}), (*patches_)(input).tensor()}, 1);
    const Tensor features = norm_->run((*blocks_)(tokens + positions_).tensor());
    return head_->run(at::dropout(features.select(1, 0), head_dropout_, is_training()));
  }

  Options::Pair image_;
  double head_dropout_;
  Tensor class_token_, positions_;
  std::shared_ptr<Sequential> patches_, blocks_;
  std::shared_ptr<Layer> norm_, head_;
};

}  // namespace

std::shared_ptr<Model> make_vision_transformer(const Options& options) {
  return std::make_shared<VisionTransformer>(options);
}

}  // namespace dtrain::engine
