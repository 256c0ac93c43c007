#pragma once

#include "dtrain/engine/train/job.hpp"

namespace dtrain::engine {

/// The parts of a job that using its model takes. What only training needs is not read, so it need not exist.
struct TrainedModel {
  /// `weights` may be empty, for the job's final ones, or a name in its output. Throws UsageError; finish
  /// with file->check().
  TrainedModel(const JobSource& source, const std::filesystem::path& weights);

  /// Opens those parts. The classes are named as in the weights, or else as in the training data if it is
  /// there.
  Data read_data(Data::Parts parts) const;
  /// Throws UsageError if the weights were trained with another share of the data held out.
  void confirm_held_out(const Data& data) const;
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

 private:
  /// That of the job that trained the weights, if they are still in it.
  std::filesystem::path output_folder() const;
  void compare_models(bool chosen) const;
  void note_edited_sources() const;
  void note_later_checkpoint(const Weights& final) const;
};

}  // namespace dtrain::engine
