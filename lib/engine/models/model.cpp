#include "dtrain/engine/models/model.hpp"

#include <algorithm>

#include <ATen/ops/full.h>
#include <fmt/ranges.h>

#include "dtrain/common/phrases.hpp"
#include "dtrain/common/suggestions.hpp"
#include "dtrain/engine/config/patterns.hpp"
#include "dtrain/engine/core/raw_tensor.hpp"

namespace dtrain::engine {

namespace {

/// A later layer may work in place.
Tree copy_of(const Tree& tree) {
  return tree.transform([](const Tensor& leaf) { return leaf.clone(); });
}

}  // namespace

Tree Model::operator()(const Tree& input) {
  enter(input);
  Tree output = forward(input);
  leave(output);
  return output;
}

void Model::enter(const Tree& input) {
  if (hooks_.before) hooks_.before();
  if (tap_) tap_->input = copy_of(input);
}

void Model::leave(const Tree& output) {
  if (tap_) tap_->output = copy_of(output);
  if (hooks_.after) hooks_.after(output);
}

Model::Tap& Model::tap() {
  start_reporting();
  return tap_ ? *tap_ : tap_.emplace();
}

void Model::set_hooks(Hooks hooks) {
  if (hooks.before) start_reporting();
  hooks_ = std::move(hooks);
}

void Model::place(at::Device device, bool channels_last, bool with_parameters) {
  for (const Tensor& buffer : buffers()) buffer.set_data(buffer.to(device));
  if (!with_parameters) return;
  to(device);
  for (const Tensor& parameter : parameters()) {
    const bool interleaved = channels_last && parameter.dim() == 4;
    parameter.set_data(
        parameter.detach().to(parameter.options(), /*non_blocking=*/false, /*copy=*/true,
                              interleaved ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous));
  }
}

bool Model::takes_tokens() const {
  for (const auto& child : children()) {
    if (child->parameters().empty()) continue;
    const auto* first = child->as<Model>();
    return first != nullptr && first->takes_tokens();
  }
  return false;
}

void require_memory_for_model(double bytes) {
  require_memory(3 * bytes, "the model, with its gradients and a copy for checkpoints,");
}

Tensor Model::add_parameter(const std::string& name, at::IntArrayRef shape, double value) {
  require_memory_for_model(size_in_bytes(shape, at::kFloat));
  return register_parameter(name, at::full(shape, value, at::kFloat));
}

std::vector<std::string> read_patterns(const Options& options, const std::string& key,
                                       const std::vector<std::string>& names) {
  std::vector<std::string> patterns = options.texts(key);
  for (const std::string& pattern : patterns) {
    const auto covered = [&](const std::string& name) { return covers(pattern, name); };
    if (names.empty() || std::ranges::any_of(names, covered)) continue;
    options.refuse(key, fmt::format("{:?} matches no parameter; {}", pattern, suggest(pattern, names)));
  }
  return patterns;
}

NamedTensors state_dict(const Model& model) {
  NamedTensors state;
  for (const auto& tensors : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : tensors) state[item.key()] = item.value().detach();
  }
  return state;
}

void load_state_dict(const Model& model, const NamedTensors& source, const std::string& prefix,
                     const std::vector<std::string>& skipped) {
  constexpr size_t kMostListed = 6;
  const NamedTensors state = state_dict(model);
  std::vector<std::string> misfits;
  for (const auto& [name, tensor] : state) {
    if (any_covers(skipped, name)) continue;
    const auto found = source.find(prefix + name);
    if (found == source.end()) {
      if (!name.ends_with("num_batches_tracked")) misfits.push_back(name + " is missing");
    } else if (found->second.sizes() != tensor.sizes()) {
      misfits.push_back(
          fmt::format("{} is {}, not {}", name, Tree(found->second).describe(), Tree(tensor).describe()));
    } else {
      tensor.copy_(found->second);
    }
  }
  for (const auto& entry : source) {
    if (!entry.first.starts_with(prefix)) continue;
    const std::string name = entry.first.substr(prefix.size());
    if (!state.contains(name) && !any_covers(skipped, name)) misfits.push_back(name + " is not in the model");
  }
  if (misfits.empty()) return;
  throw UsageError("the weights do not fit the model: {}", some_of(misfits, kMostListed, "; "));
}

}  // namespace dtrain::engine
