// The engine with layers that misbehave on request, for the end-to-end tests. With $STAND_IN_GPUS it trains
// on that many stand-ins.

#include <unistd.h>

#include <csignal>
#include <iostream>

#include <ATen/ATen.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "dtrain/engine.hpp"
#include "stand_in/stand_in.hpp"

using namespace dtrain::engine;

namespace {

/// Adds one of two biases by the sign of each sample's first value, so a bias may get no gradient on a rank.
class Switch : public Layer {
 public:
  explicit Switch(const Options& options) {
    const int64_t features = options.integer("features", kRequired);
    biases_ = {add_parameter("negative", {features}), add_parameter("positive", {features})};
  }

 private:
  Tensor compute(const Tensor& input) override {
    std::vector<Tensor> rows = input.unbind();
    for (Tensor& row : rows) row = row + biases_.at(row[0].item<float>() > 0 ? 1 : 0);
    return at::stack(rows);
  }

  std::array<Tensor, 2> biases_;
};

/// Scales by a buffer, which changes only in a training pass of one sample, and by that sample.
class Table : public Layer {
 public:
  explicit Table(const Options&) : table_(register_buffer("table", at::zeros({1}))) {}

 private:
  Tensor compute(const Tensor& input) override {
    if (is_training() && input.size(0) == 1) table_.add_(input.detach().abs().sum());
    return input * (1 + table_ / 100);
  }

  Tensor table_;
};

/// Passes its input on. $FAULT lists faults as "kind rank pass": each comes on that rank's training pass of
/// that number.
class Fault : public Layer {
 public:
  explicit Fault(const Options&) {}

 private:
  static std::string variable(const char* name) {
    return std::getenv(name) != nullptr ? std::getenv(name) : "";
  }

  Tensor compute(const Tensor& input) override {
    const bool first_attempt = variable("DTRAIN_ATTEMPT").empty() || variable("DTRAIN_ATTEMPT") == "0";
    if (!is_training() || !variable("DTRAIN_SPARE").empty() || !first_attempt) return input;
    ++passes_;
    std::istringstream faults(variable("FAULT"));
    std::string kind;
    std::string rank;
    for (int pass = 0; faults >> kind >> rank >> pass;) {
      if (rank == variable("RANK") && pass == passes_) return fail(kind, input);
    }
    return input;
  }

  static Tensor fail(const std::string& kind, const Tensor& input) {
    if (kind == "nan") return input * NAN;
    if (kind == "nan-gradient") return input + (input * 0).sqrt();
    if (kind == "detach") return input.detach();
    if (kind == "drift") return drift(input);
    if (kind == "host") return input + at::ones({input.size(1)});
    if (kind == "stall") return stall(input);
    if (kind == "waits") std::cout << "host waits " << stand_in::host_waits() << "\n" << std::flush;
    if (kind == "nccl") stand_in::fail_next_exchange();
    if (kind == "waits" || kind == "nccl") return input;
    if (kind == "throw") throw std::runtime_error("a planted fault");
    if (kind == "hang") std::cout << "pid " << ::getpid() << " hangs\n" << std::flush;
    while (kind == "hang") ::pause();
    std::raise(std::stoi(kind));
    return input;
  }

  /// Gives a GPU seconds of work, in few kernels.
  static Tensor stall(const Tensor& input) {
    const Tensor matrix = at::zeros({16384, 16384}, input.options().dtype(at::kFloat));
    for (int i = 0; i < 40; ++i) matrix.mm(matrix);
    return input;
  }

  /// Changes the bias of the Linear before it, as a faulty processor might.
  static Tensor drift(const Tensor& input) {
    const auto& bias = *input.grad_fn()->next_edges().back().function;
    dynamic_cast<const torch::autograd::AccumulateGrad&>(bias).variable.data().add_(1);
    return input;
  }

  int passes_ = 0;
};

}  // namespace

int main(int argc, char** argv) {
  models().add<Switch>("Switch");
  models().add<Table>("Table");
  models().add<Fault>("Fault");
  run_worker(argc, argv);
}
