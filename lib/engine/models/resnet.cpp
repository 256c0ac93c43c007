#include <cmath>

#include <ATen/ATen.h>

#include "architectures.hpp"
#include "dtrain/engine/models/batch_norm.hpp"
#include "dtrain/engine/models/layers.hpp"

namespace dtrain::engine {
namespace {

std::shared_ptr<Conv2d> resnet_convolution(int64_t inputs, int64_t outputs, int64_t kernel, int64_t stride) {
  auto layer = std::make_shared<Conv2d>(Conv2d::Shape{.inputs = inputs,
                                                      .outputs = outputs,
                                                      .kernel = {kernel, kernel},
                                                      .stride = {stride, stride},
                                                      .padding = {kernel / 2, kernel / 2},
                                                      .has_bias = false});
  layer->weight.detach().normal_(0, std::sqrt(2.0 / static_cast<double>(outputs * kernel * kernel)));
  return layer;
}

std::shared_ptr<BatchNorm> batch_norm(int64_t features) {
  return std::make_shared<BatchNorm>(BatchNorm::Settings{features});
}

class ResidualBlock : public Layer {
 public:
  ResidualBlock(int64_t inputs, int64_t width, int64_t stride, bool bottleneck) {
    const int64_t outputs = bottleneck ? 4 * width : width;
    if (bottleneck) add_step(inputs, width, 1, 1);
    add_step(bottleneck ? width : inputs, width, 3, stride);
    add_step(width, outputs, bottleneck ? 1 : 3, 1);
    if (stride == 1 && inputs == outputs) return;
    downsample_ = register_module("downsample", std::make_shared<Sequential>());
    downsample_->append(resnet_convolution(inputs, outputs, 1, stride));
    downsample_->append(batch_norm(outputs));
  }

 private:
  void add_step(int64_t inputs, int64_t outputs, int64_t kernel, int64_t stride) {
    const std::string number = std::to_string(convolutions_.size() + 1);
    convolutions_.push_back(
        register_module("conv" + number, resnet_convolution(inputs, outputs, kernel, stride)));
    norms_.push_back(register_module("bn" + number, batch_norm(outputs)));
  }

  Tensor compute(const Tensor& input) override {
    Tensor value = input;
    for (size_t i = 0; i + 1 < norms_.size(); ++i) {
      value = norms_[i]->run_rectified(convolutions_[i]->run(value));
    }
    value = norms_.back()->run(convolutions_.back()->run(value));
    return value.add_(downsample_ ? (*downsample_)(input).tensor() : input).relu_();
  }

  std::vector<std::shared_ptr<Conv2d>> convolutions_;
  std::vector<std::shared_ptr<BatchNorm>> norms_;
  std::shared_ptr<Sequential> downsample_;
};

/// Blocks in each stage: ImageNet's five depths, or CIFAR's 6n + 2.
std::vector<int64_t> resnet_stages(int64_t depth) {
  static const std::map<int64_t, std::vector<int64_t>> kImageNet = {
      {18, {2, 2, 2, 2}}, {34, {3, 4, 6, 3}}, {50, {3, 4, 6, 3}}, {101, {3, 4, 23, 3}}, {152, {3, 8, 36, 3}}};
  if (kImageNet.contains(depth)) return kImageNet.at(depth);
  if (depth % 6 == 2) return {depth / 6, depth / 6, depth / 6};
  throw UsageError("there is no ResNet of depth {}; choose 18, 34, 50, 101 or 152, or 6n + 2 such as 20",
                   depth);
}

void append_resnet_stem(Sequential& model, int64_t channels, int64_t width, bool shrinks) {
  model.append(resnet_convolution(channels, width, shrinks ? 7 : 3, shrinks ? 2 : 1), "", "conv1");
  model.append(batch_norm(width), "", "bn1");
  model.append(std::make_shared<Relu>(/*in_place=*/true), "", "relu");
  if (shrinks) {
    model.append(
        std::make_shared<MaxPool2d>(MaxPool2d::Shape{.kernel = {3, 3}, .stride = {2, 2}, .padding = {1, 1}}),
        "", "maxpool");
  }
}

}  // namespace

std::shared_ptr<Model> make_resnet(const Options& options) {
  const int64_t depth = options.integer("depth", 18, {8, 1202});
  const std::vector<int64_t> stages = resnet_stages(depth);
  const bool imagenet = stages.size() == 4;
  const bool bottleneck = imagenet && depth >= 50;
  const std::string stem = options.choice("stem", imagenet ? "imagenet" : "cifar", {"imagenet", "cifar"});
  int64_t width = imagenet ? 64 : 16;
  int64_t channels = width;

  auto model = std::make_shared<Sequential>();
  append_resnet_stem(*model, options.integer("in_channels", 3), width, stem == "imagenet");
  for (size_t stage = 0; stage < stages.size(); ++stage, width *= 2) {
    auto blocks = std::make_shared<Sequential>();
    for (int64_t i = 0; i < stages[stage]; ++i) {
      blocks->append(
          std::make_shared<ResidualBlock>(channels, width, stage > 0 && i == 0 ? 2 : 1, bottleneck));
      channels = bottleneck ? 4 * width : width;
    }
    model->append(blocks, "", fmt::format("layer{}", stage + 1));
  }
  model->append(stateless([](const Tensor& input) { return at::adaptive_avg_pool2d(input, {1, 1}); }), "",
                "avgpool");
  model->append(stateless([](const Tensor& input) { return input.flatten(1); }), "", "flatten");
  model->append(std::make_shared<Linear>(channels, options.integer("num_classes", 1000)), "", "fc");
  return model;
}

}  // namespace dtrain::engine
