#include "dtrain/engine/data/data.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randperm.h>

#include "dtrain/engine/core/bytes.hpp"
#include "readers.hpp"

namespace dtrain::engine {
namespace {

void read_transforms(const Options& options, Split& split) {
  for (const Options& item : options.sections("transforms")) {
    split.transforms.push_back(transforms().make(item));
  }
}

/// Keeps the samples that torch.utils.data.random_split gives one part, with a generator of that seed.
void take_part(const Options& options, Split& split) {
  const std::vector<double> lengths = options.numbers("lengths", kPositive, /*required=*/true);
  const int64_t part = options.integer("part", kRequired, {0, static_cast<double>(lengths.size()) - 1});
  const int64_t seed = options.integer("seed", 0, {0, 1e15});
  if (!options.sound() || split.size == 0) return;
  const double total = std::ranges::fold_left(lengths, 0.0, std::plus());
  const auto size = static_cast<double>(split.size);
  int64_t first = 0;
  int64_t count = 0;
  for (const double length : lengths | std::views::take(part + 1)) {
    first += std::exchange(count, static_cast<int64_t>(total == size ? length : length / total * size));
  }
  if (part + 1 == std::ssize(lengths)) count = split.size - first;
  if (count == 0) return options.refuse("lengths", "they leave this part empty");
  const Tensor order = at::randperm(split.size, at::detail::createCPUGenerator(seed), at::kLong);
  split.index = listed_order({std::from_range, std::span(order.const_data_ptr<int64_t>() + first, count)});
  split.size = count;
}

void read_samples(const Options& options, Split& split) {
  const size_t mistakes = options.mistakes();
  const bool is_split = options.has("random_split");
  split.dataset = datasets().make(options);
  if (!split.dataset || options.mistakes() > mistakes) return;
  if (split.dataset->size() < 1) options.refuse("", "the data set is empty");
  options.attempt([&] {
    if (!split.dataset->is_token_sequence()) {
      require_memory(16.0 * static_cast<double>(split.dataset->size()), "the order of the samples");
    }
    split.size = split.dataset->size();
  });
  if (is_split) take_part(options.section("random_split"), split);
}

/// Moves a seeded share of the training samples to `held`.
void hold_out(const Options& options, Split& train, Split& held) {
  const double share = options.number("split", kRequired, kFraction);
  if (train.size == 0) return;
  const int64_t count = std::llround(share * static_cast<double>(train.size));
  if (count == 0 || count == train.size) {
    options.refuse("split", fmt::format("it leaves one side of the {} samples empty", train.size));
  }
  Random random(Purpose::kSplit, {train.seed});
  if (train.dataset->is_token_sequence()) {
    held.index = computed_permutation(random, train.size);
  } else {
    std::vector<int64_t> order = random.permutation(train.size);
    std::sort(order.begin(), order.begin() + count);
    std::sort(order.begin() + count, order.end());
    held.index = listed_order(std::move(order));
  }
  held.index = [base = train.index, places = held.index](int64_t position) { return base(places(position)); };
  held.dataset = train.dataset;
  held.size = count;
  train.index = [all = held.index, count](int64_t position) { return all(count + position); };
  train.size -= count;
}

void add_pipeline(Split& split, const Options& options, const Options& training) {
  if (interpreter() == nullptr || !split.dataset) return;
  options.attempt([&] { interpreter()->add_pipeline(split, options, training); });
}

std::string value_changes(const Split& split) {
  std::string text;
  for (const auto& transform : split.transforms) {
    const std::string change = transform ? transform->describe_value_change() : "";
    if (!change.empty()) text += (text.empty() ? "" : " and ") + change;
  }
  return text.empty() ? "no Normalize" : text;
}

/// The transforms of "eval" or "test". They are its own, so it is easy to forget one that the model relies
/// on.
Split read_scored(const Options& options, const Split& train) {
  Split split{.channels_last = train.channels_last, .seed = train.seed};
  read_transforms(options, split);
  if (value_changes(split) != value_changes(train)) {
    options.note(
        "", fmt::format("has {}, but data.train has {}. The model will be scored on other values than it "
                        "learns from, which lowers its scores",
                        value_changes(split), value_changes(train)));
  }
  return split;
}

}  // namespace

Registry<Dataset>& datasets() {
  static Registry<Dataset> registry{{"cifar", read_cifar},
                                    {"idx", read_idx},
                                    {"image_folder", read_image_folder},
                                    {"numpy", read_numpy},
                                    {"paired_folders", read_paired_folders},
                                    {"tokens", read_tokens}};
  return registry;
}

bool scales_target_images(const Options& options, int64_t count, const std::function<int(int64_t)>& largest) {
  constexpr int kLargestLabel = 31;  // No picture is that dark throughout.
  if (options.has(kScaleTargetsKey)) return options.flag(kScaleTargetsKey, true);
  int seen = 0;
  for (int64_t index = 0; index < count && seen <= kLargestLabel; ++index) {
    seen = std::max(seen, largest(index));
  }
  if (seen > 0 && seen <= kLargestLabel) {
    options.refuse(kScaleTargetsKey,
                   "the targets hold only small numbers, or a palette's indices. Set this to false if they "
                   "are masks, to "
                   "keep those values, or to true if they are pictures, to scale them to [0, 1]");
  }
  return true;
}

Options Data::section(const Options& options, const std::string& part) {
  return options.has("root") ? options.section(part).within(options.path("root")) : options.section(part);
}

Data Data::read(const Options& options, int64_t seed, bool channels_last, Parts parts) {
  const Options train = section(options, "train");
  Data data{.train = {.shuffle = train.flag("shuffle", true), .channels_last = channels_last, .seed = seed},
            .drop_last = train.flag("drop_last", false),
            .prefetch = static_cast<int>(options.integer("prefetch", 2, {1, 64}))};
  if (options.has("threads")) data.threads = options.integer("threads", kRequired, {0, 256});
  // A Python data set may have an argument of that name.
  const bool held_out = options.has("eval") && section(options, "eval").has("split") &&
                        !is_python_type(section(options, "eval").peek("type"));
  read_transforms(train, data.train);
  parts.train || (parts.eval && held_out) ? read_samples(train, data.train) : train.abandon();
  add_pipeline(data.train, train, train);

  for (const auto& [part, split, opens] :
       {std::tuple("eval", &data.eval, parts.eval), std::tuple("test", &data.test, parts.test)}) {
    if (!options.has(part)) continue;
    const Options scored = section(options, part);
    *split = read_scored(scored, data.train);
    if (!opens) {
      scored.abandon();
    } else if (split == &data.eval && held_out) {
      hold_out(scored, data.train, **split);
    } else {
      read_samples(scored, **split);
    }
    add_pipeline(**split, scored, train);
  }

  data.classes = options.texts("classes");
  if (data.train.size > 0 && !data.train.dataset->classes().empty()) {
    if (!data.classes.empty()) options.note("classes", "is taken over by the training data's own names");
    data.use_classes(options, data.train.dataset->classes());
  }
  return data;
}

void Data::use_classes(const Options& options, std::vector<std::string> names) {
  classes = std::move(names);
  for (const auto& [part, split] : {std::pair("eval", &eval), std::pair("test", &test)}) {
    if (!*split || (*split)->size == 0) continue;
    section(options, part).attempt([&dataset = *(*split)->dataset, this] {
      dataset.number_classes(classes);
    });
  }
}

void Data::start_pipelines(int loading_threads) const {
  for (const Split* split : {&train, eval ? &*eval : nullptr, test ? &*test : nullptr}) {
    if (split != nullptr && split->pipeline) split->pipeline->start(loading_threads);
  }
}

std::filesystem::path Data::changed_file() const {
  const std::filesystem::path file = train.dataset->changed_file();
  return file.empty() && eval ? eval->dataset->changed_file() : file;
}

void Data::expect_tokens() const {
  for (const Split* split : {&train, eval ? &*eval : nullptr, test ? &*test : nullptr}) {
    if (split != nullptr && split->dataset) split->dataset->expect_tokens();
  }
}

}  // namespace dtrain::engine
