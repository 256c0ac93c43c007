#include "dtrain/engine/config/identity.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "dtrain/common/json.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/engine/config/patterns.hpp"

namespace dtrain::engine {
namespace {

/// No other rank can tell what these are.
const std::vector<std::string> kLocal = {
    "checkpoint.keep",   "data.prefetch",       "data.test",
    "data.threads",      "train.cuda_graph",    "train.device",
    "train.tensorboard", "train.deterministic", "parallel.process_group"};

/// These change how the work is done or recorded, and not what is trained.
const std::vector<std::string> kIncidental = {"checkpoint",
                                              "data.classes",
                                              "parallel.shard",
                                              "parallel.blocks",
                                              "train.channels_last",
                                              "train.log_every",
                                              "train.micro_batch_size",
                                              "parallel.ddp.bucket_cap_mb",
                                              "parallel.ddp.find_unused_parameters"};

/// These define the training, but a resumed run may still change them. So it may the last stage's length.
const std::vector<std::string> kAdjustable = {"train.epochs",
                                              "train.steps",
                                              "train.eval_every",
                                              "train.precision",
                                              "train.scaler",
                                              "train.early_stopping",
                                              "parallel.ddp.exchange_dtype",
                                              "python.arguments"};

Settings without(Settings settings, const std::vector<std::string>& keys) {
  std::erase_if(settings, [&](const auto& entry) { return any_covers(keys, entry.first); });
  return settings;
}

std::vector<std::string> length_keys(int stage) {
  return {fmt::format("stages.{}.epochs", stage), fmt::format("stages.{}.steps", stage)};
}

}  // namespace

Identity::Identity(Settings settings, Settings fingerprints, std::function<Settings()> sampled)
    : settings_(std::move(settings)), fingerprints_(std::move(fingerprints)), sampled_(std::move(sampled)) {}

Settings Identity::shared() const {
  Settings all = fingerprints_;
  all.insert(settings_.begin(), settings_.end());
  return without(std::move(all), kLocal);
}

Settings Identity::defining() const { return without(shared(), kIncidental); }

Settings Identity::fixed() const {
  const auto given = [&](const std::string& key) { return settings_.contains(key); };
  int last = 0;
  while (std::ranges::any_of(length_keys(last + 1), given)) ++last;
  return without(without(defining(), kAdjustable), length_keys(last));
}

Identity Identity::in_format(int format) const {
  if (format > 2 || !sampled_) return *this;
  Settings sampled = sampled_();
  if (format == 1) {
    std::erase_if(sampled, [](const auto& entry) { return entry.first.ends_with(kSampledFilesKey); });
  }
  return Identity(settings_, std::move(sampled));
}

std::string differences(const Settings& first, const Settings& second, const std::string& sentence) {
  constexpr size_t kMostListed = 5;
  const auto value = [](const Settings& settings, const std::string& key) {
    return settings.contains(key) ? settings.at(key) : "unset";
  };
  Settings all = first;
  all.insert(second.begin(), second.end());
  std::vector<std::string> changes;
  for (const auto& [key, ignored] : all) {
    if (value(first, key) == value(second, key)) continue;
    changes.push_back(fmt::format(fmt::runtime(sentence), key, value(first, key), value(second, key)));
  }
  return some_of(changes, kMostListed, "; ");
}

std::string encode_settings(const Settings& settings) { return dump_json(nlohmann::json(settings)); }

Settings decode_settings(std::string_view text) { return parse_json(text).get<Settings>(); }

}  // namespace dtrain::engine
