// What Python calls to run the engine.

#include <torch/library.h>

#include "components.hpp"
#include "dtrain/common/json.hpp"
#include "dtrain/engine/kernels/overrides.hpp"
#include "dtrain/engine/worker/fit.hpp"
#include "dtrain/engine/worker/worker.hpp"

namespace dtrain::engine::python {
namespace {

class Host : public Interpreter {
 public:
  Host() {
    models().set_python_factory(read_model);
    losses().set_python_factory(read_loss);
    datasets().set_python_factory(read_dataset);
    transforms().set_python_factory(read_transform);
    interpreter() = this;
  }

  void backward(const Tensor& loss, const Tensor& gradient) override {
    Object::host().call("backward", {{loss, gradient}});
  }

  Settings sources() override { return Object::host().call("sources").fields; }
  std::string stack() override { return Object::host().call("stack").fields.at("text"); }

  void add_pipeline(Split& split, const Options& options, const Options& training) override {
    python::add_pipeline(split, options, training);
  }
};

void install_host() { static Host host; }

void become_worker(std::vector<std::string> words) {
  install_host();
  const auto overrides = kernels::override_operators();
  auto pointers = words | std::views::transform([](std::string& word) { return word.data(); }) |
                  std::ranges::to<std::vector>();
  run_worker(static_cast<int>(pointers.size()), pointers.data());
}

std::string fit_job(std::string path, std::string text, int64_t round, bool may_regroup) {
  install_host();
  const auto overrides = kernels::override_operators();
  const FitResult result = fit({std::move(path), std::move(text)}, static_cast<int>(round), may_regroup);
  nlohmann::ordered_json json{{"status", result.status},
                              {"output", result.output.native()},
                              {"steps", result.outcome.steps},
                              {"metrics", result.outcome.evaluation.value_or(Evaluation()).metrics}};
  if (result.failure) json["failure"] = channel::encode(*result.failure);
  return dump_json(json);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(dtrain, library) {
  library.def("become_worker(str[] words) -> ()", become_worker);
  library.def("fit(str path, str text, int round, bool may_regroup) -> str", fit_job);
}

}  // namespace dtrain::engine::python
