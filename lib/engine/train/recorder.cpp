#include "recorder.hpp"

namespace dtrain::engine {

void Recorder::reopen(const Placement& placement) {
  metrics_.reset();
  checkpoints_.reset();
  folder_.reset();
  messages_.show(placement.rank == 0);
  if (placement.rank != 0) return;
  folder_.emplace(job_.output, job_.identity, placement.launch, placement.attempt);
  checkpoints_.emplace(*folder_, job_.checkpoint.keep);
  if (folder_->took_data_on_trust()) messages_.took_data_on_trust();
}

std::optional<TensorFile> Recorder::load() {
  if (!is_open()) return std::nullopt;
  auto found = checkpoints_->load_newest([&](const std::string& warning) { messages_.warn(warning); });
  if (found && found->metadata.at(kCheckpointFormatKey) == "1") {
    std::string& text = found->metadata.at(State::kKey);
    text = State::decode_format_1(text, job_.steps_per_epoch(), MetricsLog::evaluations(*folder_)).encode();
  }
  return found;
}

void Recorder::begin(const State& state, bool finished) {
  if (!is_open()) return;
  if (!finished) require_room(job_.output, job_.checkpoint_bytes());
  metrics_.emplace(*folder_, state.latest_rows, job_.train.tensorboard && !finished);
}

void Recorder::log(const Row& row) {
  if (is_open()) metrics_->add(row);
}

void Recorder::write_weights(const std::string& name, NamedTensors weights) const {
  if (!is_open()) return;
  TensorFile file{std::move(weights), {{"format", "pt"}}};
  job_.labels.add_to(file);
  for (const auto& [companion, text] : job_.model->companion_files()) {
    folder_->write(companion, text, Survives::kPowerCut);
  }
  folder_->write(name, EncodedFile(file, /*sealed=*/false).parts(), Survives::kPowerCut);
}

void Recorder::save(TensorFile state, int64_t step) {
  if (!is_open()) return;
  job_.labels.add_to(state);
  checkpoints_->save(std::move(state), step);
}

void Recorder::wait() {
  if (is_open()) checkpoints_->wait();
}

bool Recorder::busy() { return is_open() && checkpoints_->busy(); }

}  // namespace dtrain::engine
