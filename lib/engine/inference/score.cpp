#include <cmath>

#include "dtrain/common/json.hpp"
#include "dtrain/engine/core/errors.hpp"
#include "dtrain/engine/inference/inference.hpp"
#include "dtrain/engine/train/agreement.hpp"
#include "dtrain/engine/train/evaluate.hpp"
#include "trained_model.hpp"

namespace dtrain::engine {
namespace {

std::shared_ptr<Model> read_teacher(const TrainedModel& trained) {
  if (!trained.root.has("teacher")) return nullptr;
  const Options options = trained.root.section("teacher");
  auto teacher = build_model(options, trained.seed);
  load_teacher(options, teacher);
  return teacher;
}

/// What the ranks must share for their parts to add up to one score.
Settings facts_of(const TrainedModel& trained, const Split& split, const Loader::Settings& loading) {
  Settings facts = Identity(trained.file->settings()).shared();
  facts["the weights"] =
      fmt::format("{:016x}", static_cast<uint64_t>(checksum_of(state_dict(*trained.model))));
  facts["the samples"] = fmt::format("{} in batches of {}", split.size, loading.batching.micro_batch);
  for (const auto& [key, value] : split.dataset->fingerprints()) facts["the data's " + key] = value;
  return facts;
}

}  // namespace

std::string Score::describe() const {
  return fmt::format("{} on data.{}: {}", weights.native(), data, evaluation.describe());
}

std::string Score::json() const {
  nlohmann::ordered_json json = evaluation;
  json["data"] = data;
  json["weights"] = weights.native();
  return dump_json(json);
}

std::optional<Score> score_weights(const JobSource& source, const std::filesystem::path& weights,
                                   const Placement& placement, Watch& watch) {
  const TrainedModel trained(source, weights);
  const Options options = trained.root.section("data");
  const bool tests = options.has("test");
  if (!tests && !options.has("eval")) {
    options.refuse("", "there is nothing to score on; add data.test or data.eval");
  }
  const Data data = trained.read_data({.train = false, .eval = !tests, .test = tests});
  data.start_pipelines(trained.train.threads(data));
  const std::shared_ptr<Model> teacher = read_teacher(trained);
  const auto objective = std::make_shared<Objective>(trained.loss_parent(), trained.model, teacher);
  trained.file->check();

  const std::string part = tests ? "test" : "eval";
  const Split& split = tests ? *data.test : *data.eval;
  if (split.dataset == data.train.dataset) trained.confirm_held_out(data);
  fit_objective(*objective, split);
  try_samples(*objective, split, options.where(part));

  const TrainOptions& train = trained.train;
  const at::Device device = train.device(placement);
  const Loader::Settings loading = train.loading(data, split.size, placement, device);
  const Settings facts = placement.size > 1 ? facts_of(trained, split, loading) : Settings();
  use_device(device);
  Group group(placement, trained.parallel.process_group, device, watch);
  confirm_same_job(facts, 0, device, group);
  const auto trainable =
      make_trainable({trained.model, teacher, objective, {}, train.precision, train.channels_last});
  trainable->prepare(device, /*with_parameters=*/true);
  const auto evaluation = evaluate(*trainable, split, loading, group, [] { return false; });
  group.close();
  if (std::isnan(evaluation->metric("loss"))) {
    throw NotFinite(
        "the loss of {} on data.{} is not a number. Check both for NaNs, and that some labels count",
        trained.weights.native(), part);
  }
  if (placement.rank != 0) return std::nullopt;
  return Score{trained.weights, part, *evaluation, trained.file->notes()};
}

}  // namespace dtrain::engine
