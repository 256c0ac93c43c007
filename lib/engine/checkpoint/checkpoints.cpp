#include "dtrain/engine/checkpoint/checkpoints.hpp"

#include <algorithm>
#include <cmath>

#include "dtrain/common/text.hpp"
#include "dtrain/engine/checkpoint/shards.hpp"
#include "dtrain/engine/core/pieces.hpp"

namespace dtrain::engine {
namespace {

namespace fs = std::filesystem;

constexpr int kWholeFormat = 2;
constexpr int kFormat = 3;  // It adds shards.

/// Newest first.
std::vector<int64_t> steps_in(const fs::path& output) {
  std::vector<int64_t> found;
  const fs::path folder = output / checkpoint_name(0).parent_path();
  if (!fs::exists(folder)) return found;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const fs::path& file = entry.path();
    const std::string stem = file.stem();
    const auto step = parse_number<int64_t>(stem.substr(stem.find('-') + 1));
    if (step && checkpoint_name(*step).filename() == file.filename()) found.push_back(*step);
  }
  std::ranges::sort(found, std::greater());
  return found;
}

}  // namespace

fs::path checkpoint_name(int64_t step) { return fmt::format("checkpoints/step-{:09}.safetensors", step); }

std::map<std::string, Tensor> model_in(const TensorFile& state) {
  std::map<std::string, Tensor> tensors = state.tensors;
  std::erase_if(tensors, [](const auto& entry) { return !entry.first.starts_with(kModelPrefix); });
  return tensors;
}

fs::path newest_checkpoint(const fs::path& output) {
  const std::vector<int64_t> steps = steps_in(output);
  return steps.empty() ? fs::path() : output / checkpoint_name(steps.front());
}

std::optional<TensorFile> Checkpoints::load_newest(
    const std::function<void(const std::string&)>& warn) const {
  std::vector<fs::path> damaged;
  for (const int64_t step : steps_in(folder_.path())) {
    const fs::path path = folder_.path() / checkpoint_name(step);
    const Bytes bytes = map_file(path);
    if (!seal_is_intact(bytes.view)) {
      damaged.push_back(path);
      continue;
    }
    TensorFile state = TensorFile::parse(bytes);
    if (const int format = parse_number<int>(state.metadata[kCheckpointFormatKey]).value_or(0);
        format < 1 || format > kFormat) {
      throw UsageError("{} has format {}, and this dtrain reads {}; use a newer one", path.native(),
                       state.metadata[kCheckpointFormatKey], kFormat);
    }
    if (const auto shards = Shards::named_in(state); shards && !shards->are_intact(path.parent_path())) {
      damaged.push_back(path);
      continue;
    }
    open_shards(state, path.parent_path());
    for (const fs::path& bad : damaged) {
      warn(fmt::format("{} is damaged: its checksum does not match. Falling back to step {}", bad.native(),
                       step));
      fs::rename(bad, bad.native() + ".damaged");
    }
    return state;
  }
  if (damaged.empty()) return std::nullopt;
  throw UsageError("every checkpoint in {} is damaged; restore one, or remove them to train from the start",
                   damaged.front().parent_path().native());
}

void Checkpoints::save(TensorFile state, int64_t step) {
  wait();
  state.metadata[kCheckpointFormatKey] = std::to_string(kWholeFormat);
  if (Shards::named_in(state)) state.metadata[kCheckpointFormatKey] = std::to_string(kFormat);
  // The future keeps its function, so the state moves out of it, to be freed as soon as it is written.
  saving_ = std::async(std::launch::async, [this, state = std::move(state), step]() mutable {
    write(std::exchange(state, {}), step);
  });
}

bool is_spoilt(const TensorFile& state, std::string_view name) {
  const Tensor& tensor = state.tensors.at(std::string(name));
  if (!tensor.is_floating_point() || std::isfinite(tensor.sum().item<double>())) return false;
  name = whole_name(name);
  const bool trained =
      !skip(name, kModelPrefix) || state.tensors.contains(fmt::format("optimizer/{}/step", name));
  return trained ? !tensor.isfinite().all().item<bool>() : tensor.isnan().any().item<bool>();
}

void require_unspoilt(const TensorFile& state, int64_t step) {
  for (const std::string& name : state.tensors | std::views::keys) {
    if (is_spoilt(state, name)) {
      throw NotFinite(
          "{} is not finite after step {}, so that step was not saved. Lower the rate or clip the gradients",
          whole_name(name), step);
    }
  }
}

void Checkpoints::write(const TensorFile& state, int64_t step) const {
  require_unspoilt(state, step);
  folder_.write(checkpoint_name(step), EncodedFile(state, /*sealed=*/true).parts(), Survives::kPowerCut);
  const std::vector<int64_t> all = steps_in(folder_.path());
  for (size_t i = keep_; i < all.size(); ++i) folder_.remove(checkpoint_name(all[i]));
  remove_unused_shards(state, step);
}

/// Those of checkpoints that are gone, replaced or never finished. No rank writes any while this runs.
void Checkpoints::remove_unused_shards(const TensorFile& latest, int64_t step) const {
  const fs::path folder = checkpoint_name(step).parent_path();
  const std::string used = Shards::named_in(latest).value_or(Shards()).folder;
  std::vector<fs::path> unused;
  for (const auto& entry : fs::directory_iterator(folder_.path() / folder)) {
    const fs::path name = entry.path().filename();
    if (!entry.is_directory() || !name.native().starts_with("step-") || name == used) continue;
    const fs::path checkpoint = fs::path(entry.path()).replace_extension(".safetensors");
    const bool is_named = exists(checkpoint) || fs::exists(checkpoint.native() + ".damaged");
    if (!is_named || name.stem() == checkpoint_name(step).stem()) unused.push_back(folder / name);
  }
  for (const fs::path& name : unused) folder_.remove(name);
}

void Checkpoints::wait() {
  if (saving_.valid()) saving_.get();
}

bool Checkpoints::busy() {
  if (saving_.valid() && saving_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) wait();
  return saving_.valid();
}

}  // namespace dtrain::engine
