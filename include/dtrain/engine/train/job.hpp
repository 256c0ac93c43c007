#pragma once

#include <filesystem>

#include "dtrain/engine/config/identity.hpp"
#include "dtrain/engine/config/job_file.hpp"
#include "dtrain/engine/optim/optimizer.hpp"
#include "dtrain/engine/train/options.hpp"
#include "dtrain/engine/train/trainable.hpp"
#include "dtrain/engine/train/weights.hpp"

namespace dtrain::engine {

/// Steps that share a loss, an optimizer and a schedule. A job without `stages` is one stage.
struct Stage {
  int64_t first_step;
  int64_t steps;
  std::shared_ptr<Objective> objective;
  std::shared_ptr<Trainable> trainable;
  std::vector<std::string> frozen;
  std::vector<ParameterGroup> groups;
  Schedule schedule;

  int64_t end() const { return first_step + steps; }
};

/// A job that has been read and found sound, with its data open and its models built on the CPU.
///
/// Steps are its unit. They run on through epochs, which are passes over the data, whatever the stage.
struct Job {
  /// Throws UsageError with all its mistakes. Some samples are run through every stage to find misfits.
  static Job load(const JobSource& source);

  /// Of the training data, in an epoch.
  int64_t samples() const;
  Batching batching(int ranks) const { return train.batching(samples(), ranks); }
  int64_t steps_per_epoch() const { return batching(1).steps(); }
  int64_t steps() const { return stages.back().end(); }
  int64_t epochs() const { return divide_up(steps(), steps_per_epoch()); }

  // These take a count of finished steps.

  /// The stage of the next step; the last stage, once all are over.
  const Stage& stage_after(int64_t step) const;
  /// Whether one of the regular evaluations follows. Others follow the end of each stage.
  bool evaluates_regularly_after(int64_t step) const;
  bool ends_stage(int64_t step) const { return step == stage_after(step - 1).end(); }
  /// Whether an epoch or a stage ends there, or an evaluation follows.
  bool pauses_after(int64_t step) const;

  /// The least that one checkpoint takes.
  uint64_t checkpoint_bytes() const;

  std::shared_ptr<JobFile> file;
  std::string name;
  int64_t seed = 0;
  Identity identity;
  std::filesystem::path output;
  TrainOptions train;
  ParallelOptions parallel;
  CheckpointOptions checkpoint;
  Data data;
  std::shared_ptr<Model> model;
  std::shared_ptr<Model> teacher;  ///< Null without one.
  std::vector<Stage> stages;
  bool returns_model = false;  ///< The program goes on to use `model`, on every rank.
  OutputLabels labels;         ///< For the files of weights.
};

/// The job file says what to do; the checksums of the `weights`, and the data sets that are open, say with
/// what.
Identity identify(const JobFile& file, const Settings& weights, const Data& data);

/// What `dtrain check` prints. Throws UsageError if the job could not write its output.
std::string describe_plan(const Job& job, int ranks);

}  // namespace dtrain::engine
