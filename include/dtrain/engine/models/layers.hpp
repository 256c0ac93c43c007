#pragma once

// The layers that whole models are made of, with the state names and initial values of PyTorch's.

#include "dtrain/engine/models/model.hpp"

namespace dtrain::engine {

class Linear : public Layer {
 public:
  Linear(int64_t inputs, int64_t outputs, bool has_bias = true);

  Tensor weight, bias;

 private:
  Tensor compute(const Tensor& input) override;
};

class Conv2d : public Layer {
 public:
  struct Shape {
    int64_t inputs, outputs;
    Options::Pair kernel;
    Options::Pair stride{1, 1}, padding{0, 0}, dilation{1, 1}, output_padding{0, 0};
    int64_t groups = 1;
    bool has_bias = true;
    bool transposed = false;
  };

  explicit Conv2d(const Shape& shape);

  Tensor weight, bias;

 private:
  Tensor compute(const Tensor& input) override;

  Shape shape_;
};

class LayerNorm : public Layer {
 public:
  LayerNorm(std::vector<int64_t> shape, double eps, bool affine = true, bool has_bias = true);

 private:
  Tensor compute(const Tensor& input) override;

  std::vector<int64_t> shape_;
  double eps_;
  Tensor weight_, bias_;
};

class Relu : public Layer {
 public:
  explicit Relu(bool in_place) : in_place_(in_place) {}

 private:
  Tensor compute(const Tensor& input) override;

  bool in_place_;
};

class MaxPool2d : public Layer {
 public:
  struct Shape {
    Options::Pair kernel, stride, padding{0, 0}, dilation{1, 1};
    bool ceil_mode = false;
  };

  explicit MaxPool2d(const Shape& shape) : shape_(shape) {}

 private:
  Tensor compute(const Tensor& input) override;

  Shape shape_;
};

/// A layer with no state.
class Function : public Layer {
 public:
  using Body = std::function<Tensor(const Tensor& input, bool training)>;

  explicit Function(Body body) : body_(std::move(body)) {}

 private:
  Tensor compute(const Tensor& input) override { return body_(input, is_training()); }

  Body body_;
};

/// One that does the same in training as in evaluation.
template <typename Body>
std::shared_ptr<Layer> stateless(Body body) {
  return std::make_shared<Function>(
      [body = std::move(body)](const Tensor& input, bool) { return body(input); });
}

class Sequential : public Model {
 public:
  /// `where` is the place in the job file to blame if the layer fails.
  void append(std::shared_ptr<Model> layer, std::string where = "", std::string name = "");

 private:
  struct Entry {
    std::shared_ptr<Model> layer;
    std::string where;
  };

  Tree forward(const Tree& input) override;

  std::vector<Entry> entries_;
  double parameter_bytes_ = 0;
};

}  // namespace dtrain::engine
