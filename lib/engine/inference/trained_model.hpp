#pragma once

#include "dtrain/engine/train/job.hpp"

namespace dtrain::engine {

/// The parts of a job that using its model takes. What only training needs is not read, so it need not exist.
struct TrainedModel {
  /// `weights` may be empty, for the job's final ones. Throws UsageError; finish with file->check().
  TrainedModel(const JobSource& source, std::filesystem::path weights);

  /// Opens those parts. The classes are named as in the weights, or else as in the training data if it is
  /// there.
  Data read_data(Data::Parts parts) const;
  /// The section that holds the last stage's loss.
  Options loss_parent() const;

  std::shared_ptr<JobFile> file;
  Options root;
  std::filesystem::path weights;
  int64_t seed;
  TrainOptions train;
  ParallelOptions parallel;
  std::shared_ptr<Model> model;
  OutputLabels labels;
};

}  // namespace dtrain::engine
