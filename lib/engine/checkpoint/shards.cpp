#include "dtrain/engine/checkpoint/shards.hpp"

#include <ATen/ops/empty.h>

#include "dtrain/common/json.hpp"
#include "dtrain/engine/checkpoint/checkpoints.hpp"
#include "dtrain/engine/core/pieces.hpp"

namespace dtrain::engine {

DTRAIN_JSON(Shards, folder, ranks, shapes, aliases)

namespace {

namespace fs = std::filesystem;

constexpr const char* kShardsKey = "shards";

}  // namespace

std::optional<Shards> Shards::named_in(const TensorFile& checkpoint) try {
  if (!checkpoint.metadata.contains(kCheckpointFormatKey) || !checkpoint.metadata.contains(kShardsKey)) {
    return std::nullopt;
  }
  return parse_json(checkpoint.metadata.at(kShardsKey)).get<Shards>();
} catch (const nlohmann::json::exception&) {
  throw UsageError("a checkpoint's list of shards is damaged");
}

void Shards::name_in(TensorFile& checkpoint) const {
  checkpoint.metadata[kShardsKey] = dump_json(nlohmann::json(*this));
}

fs::path Shards::file(const fs::path& beside, int rank) const {
  return beside / fs::path(folder).filename() / fmt::format("rank-{}-of-{}.safetensors", rank, ranks);
}

void Shards::write(const fs::path& beside, int rank, const TensorFile& pieces) const {
  const fs::path path = file(beside, rank);
  std::error_code reported_below;
  create_directories(path.parent_path(), reported_below);
  if (!replace_file(path, path.native() + ".draft", EncodedFile(pieces, /*sealed=*/true).parts(),
                    Survives::kPowerCut)) {
    throw_write_error(errno, path);
  }
}

bool Shards::are_intact(const fs::path& beside) const {
  return std::ranges::all_of(std::views::iota(0, ranks), [&](int rank) {
    return exists(file(beside, rank)) && seal_is_intact(map_file(file(beside, rank)).view);
  });
}

void open_shards(TensorFile& checkpoint, const fs::path& beside) {
  const std::optional<Shards> shards = Shards::named_in(checkpoint);
  for (int rank = 0; shards && rank < shards->ranks; ++rank) {
    checkpoint.tensors.merge(TensorFile::parse(map_file(shards->file(beside, rank))).tensors);
  }
}

void join_pieces(TensorFile& checkpoint, std::string_view prefix) {
  const std::optional<Shards> shards = Shards::named_in(checkpoint);
  if (!shards) return;
  std::map<std::string, Tensor> joined;
  for (const auto& [key, piece] : checkpoint.tensors) {
    const std::string name(whole_name(key));
    if (!name.starts_with(prefix) || joined.contains(name)) continue;
    // "model/NAME" or "optimizer/NAME/STATE"
    const size_t begin = name.find('/') + 1;
    const std::string parameter =
        name.substr(begin, name.starts_with(kModelPrefix) ? name.size() : name.rfind('/') - begin);
    joined[name] = name == key ? piece : at::empty(shards->shapes.at(parameter), piece.options());
    if (name != key) copy_stretch(checkpoint.tensors, name, 0, joined[name].view(-1));
  }
  for (const auto& [alias, first] : shards->aliases) {
    joined[kModelPrefix + alias] = joined.at(kModelPrefix + first);
  }
  checkpoint.tensors = std::move(joined);
  checkpoint.metadata.erase(kShardsKey);
}

}  // namespace dtrain::engine
