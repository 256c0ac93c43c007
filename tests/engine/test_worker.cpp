// The engine with layers that misbehave on request, for the end-to-end tests.

#include <unistd.h>

#include <csignal>

#include <ATen/ATen.h>

#include "dtrain/engine.hpp"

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

/// Passes its input on. $FAULT, as "kind rank pass", makes it fail on that rank's training pass of that
/// number.
std::shared_ptr<Model> fault(const Options&) {
  std::string kind;
  std::string rank;
  int countdown = 0;
  std::istringstream(std::getenv("FAULT") != nullptr ? std::getenv("FAULT") : "") >> kind >> rank >>
      countdown;
  return std::make_shared<Function>([=](const Tensor& input, bool training) mutable {
    const char* attempt = std::getenv("DTRAIN_ATTEMPT");
    const char* own_rank = std::getenv("RANK");
    const bool first_attempt = attempt == nullptr || attempt == std::string("0");
    const bool spare = std::getenv("DTRAIN_SPARE") != nullptr;
    if (!training || spare || !first_attempt || own_rank == nullptr || rank != own_rank || --countdown != 0) {
      return input;
    }
    if (kind == "nan") return input * NAN;
    if (kind == "nan-gradient") return input + (input * 0).sqrt();
    if (kind == "detach") return input.detach();
    if (kind == "throw") throw std::runtime_error("a planted fault");
    while (kind == "hang") ::pause();
    std::raise(std::stoi(kind));
    return input;
  });
}

}  // namespace

int main(int argc, char** argv) {
  models().add<Switch>("Switch");
  models().add("Fault", fault);
  run_worker(argc, argv);
}
