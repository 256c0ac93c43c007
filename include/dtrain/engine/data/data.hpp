#pragma once

#include <optional>
#include <span>

#include "dtrain/engine/data/dataset.hpp"
#include "dtrain/engine/data/order.hpp"
#include "dtrain/engine/data/transforms.hpp"

namespace dtrain::engine {

/// Takes the place of Dataset::get where Python has a part in loading. Safe on several threads.
class Pipeline {
 public:
  virtual ~Pipeline() = default;

  /// Starts a process for each thread that will load. Call it on the main thread, before any loading.
  virtual void start(int threads) = 0;
  /// Whether it makes whole batches. Otherwise built-in transforms follow it, and it gives samples.
  virtual bool collates() const = 0;
  /// A sample's random numbers follow from its seed.
  virtual std::vector<Sample> load(std::span<const int64_t> samples,
                                   std::span<const uint64_t> seeds) const = 0;
};

/// The samples to train on, or those to evaluate on, with their transforms.
struct Split {
  std::shared_ptr<Dataset> dataset;
  int64_t size = 0;
  Order index = std::identity();  ///< Of each of its samples, in the data set.
  std::vector<std::shared_ptr<Transform>> transforms;
  std::shared_ptr<Pipeline> pipeline;  ///< Null without Python.
  bool shuffle = false;
  bool augments = true;  ///< Otherwise its transforms leave out what is random.
  bool channels_last = true;
  int64_t seed = 0;

  /// The indices in the order in which an epoch takes them.
  Order order(int64_t epoch) const;

  /// A sample's augmentation depends on the seed, the epoch and its index alone. Safe on several threads.
  Batch load(std::span<const int64_t> samples, int64_t epoch) const;
  /// Up to `count` samples from its start.
  Batch first(int64_t count) const;
};

/// The `data` section.
struct Data {
  /// Which data sets to open. One that is left closed is not checked, and need not exist.
  struct Parts {
    bool train = true;
    bool eval = true;
    bool test = true;
  };

  /// An `eval` that is held out of `train` opens that too.
  static Data read(const Options& options, int64_t seed, bool channels_last, Parts parts);
  /// The section of "train", "eval" or "test", with its paths starting from data.root.
  static Options section(const Options& options, const std::string& part);

  /// Numbers the classes of `eval` and `test` as `names` does, and makes those the job's.
  void use_classes(const Options& options, std::vector<std::string> names);
  /// The model starts with an embedding, so input bytes are tokens.
  void expect_tokens() const;
  /// See Pipeline::start.
  void start_pipelines(int loading_threads) const;

  /// Of `train` or `eval`: see Dataset::changed_file.
  std::filesystem::path changed_file() const;

  Split train;
  std::optional<Split> eval;
  std::optional<Split> test;
  std::vector<std::string> classes;  ///< By label, if they have names.
  bool drop_last = false;
  std::optional<int> threads;  ///< That load ahead, in each worker. By default it depends on the device.
  int prefetch = 2;            ///< Batches that each thread keeps ready.
};

}  // namespace dtrain::engine
