#include "output_writer.hpp"

namespace dtrain::engine {

void OutputWriter::reopen(const Placement& placement) {
  metrics_.reset();
  checkpoints_.reset();
  folder_.reset();
  messages_.show(placement.rank == 0);
  if (placement.rank != 0) return;
  folder_.emplace(job_.output, job_.identity, placement.launch, placement.attempt);
  checkpoints_.emplace(*folder_, job_.checkpoint.keep);
  if (folder_->took_data_on_trust()) messages_.took_data_on_trust();
}

std::optional<TensorFile> OutputWriter::load() {
  if (!is_open()) return std::nullopt;
  auto found = checkpoints_->load_newest([&](const std::string& warning) { messages_.warn(warning); });
  if (found && found->metadata.at(kCheckpointFormatKey) == "1") {
    std::string& text = found->metadata.at(State::kKey);
    text = State::decode_format_1(text, job_.steps_per_epoch(), MetricsLog::evaluations(*folder_)).encode();
  }
  if (found && !job_.parallel.shards_parameters()) join_pieces(*found);
  return found;
}

void OutputWriter::begin(const State& state, bool finished) {
  if (!is_open()) return;
  if (!finished) require_room(job_.output, job_.checkpoint_bytes());
  metrics_.emplace(*folder_, state.latest_rows, job_.train.tensorboard && !finished);
}

void OutputWriter::log(const Row& row) {
  if (is_open()) metrics_->add(row);
}

void OutputWriter::write_weights(const std::string& name, NamedTensors weights) const {
  if (!is_open()) return;
  TensorFile file{std::move(weights), {{"format", "pt"}}};
  job_.labels.add_to(file);
  const Model::SidecarFiles sidecar_files = job_.model->sidecar_files();
  for (const auto& [companion, text] : sidecar_files.texts) {
    folder_->write(companion, text, Survives::kPowerCut);
  }
  for (const auto& [companion, names] : sidecar_files.weights) {
    if (name != "model.safetensors") continue;
    TensorFile part{.metadata = {{"format", "pt"}}};
    for (const auto& [theirs, ours] : names) part.tensors[theirs] = file.tensors.at(ours);
    folder_->write(companion, EncodedFile(part, /*sealed=*/false).parts(), Survives::kPowerCut);
  }
  folder_->write(name, EncodedFile(file, /*sealed=*/false).parts(), Survives::kPowerCut);
}

void OutputWriter::save(TensorFile state, int64_t step) {
  if (!is_open()) return;
  job_.labels.add_to(state);
  checkpoints_->save(std::move(state), step);
}

void OutputWriter::save_shards(Shards shards, const State& state) {
  if (!is_open()) return;
  for (int rank = 0; rank < shards.ranks; ++rank) {
    const std::filesystem::path file = shards.file(job_.output / checkpoint_name(0).parent_path(), rank);
    if (exists(file)) continue;
    throw PermanentError(
        "rank 0 cannot see {}, which rank {} has written. With parallel.shard: parameters, put the output on "
        "a file system that all nodes share",
        file.native(), rank);
  }
  std::map<const void*, std::string> first_names;
  for (const auto& item : job_.model->named_parameters()) {
    const auto [first, is_new] = first_names.emplace(item.value().unsafeGetTensorImpl(), item.key());
    shards.shapes[item.key()] = item.value().sizes().vec();
    if (!is_new) shards.aliases[item.key()] = first->second;
  }
  TensorFile checkpoint{.metadata = {{State::kKey, state.encode()}}};
  shards.name_in(checkpoint);
  save(std::move(checkpoint), state.step);
  wait();
}

void OutputWriter::wait() {
  if (is_open()) checkpoints_->wait();
}

bool OutputWriter::busy() { return is_open() && checkpoints_->busy(); }

}  // namespace dtrain::engine
