#pragma once

#include <string>

#include "dtrain/engine/config/registry.hpp"
#include "dtrain/engine/config/settings.hpp"
#include "dtrain/engine/core/tree.hpp"

namespace dtrain::engine {

/// A tensor of bytes or floats with three dimensions is a CHW image: transforms apply to it, and bytes
/// become floats in [0, 1]. Anything else is batched as it is, by collate().
struct Sample {
  Tree input;
  Tree target;
};

class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t size() const = 0;

  /// Called from several threads at once. The same index must always give the same sample.
  virtual Sample get(int64_t index) const = 0;

  /// Names a sample in messages.
  virtual std::string describe(int64_t index) const { return "sample " + std::to_string(index); }

  /// Samples that a check should try besides the first, such as those with the lowest and highest labels.
  virtual std::vector<int64_t> extremes() const { return {}; }
  /// The sorted names of its classes, if they have names.
  virtual std::vector<std::string> classes() const { return {}; }
  /// Gives evaluation data the training data's classes, so that a missing one does not shift the labels.
  virtual void number_classes(const std::vector<std::string>& /*classes*/) {}

  /// For the job's identity: a checksum of all the data that each of its keys names. Throws UsageError.
  virtual Settings fingerprints() const { return {}; }
  /// The same as job.json's format 2 had them, for finding what was trained then.
  virtual Settings sampled_fingerprints() const { return fingerprints(); }
  /// A file whose contents, as get() reads them, no longer match its fingerprint; empty if there is none. It
  /// is asked before anything is saved.
  virtual std::filesystem::path changed_file() const { return {}; }

  /// Whether its samples are stretches of one text, with each token's successor as its target. Classes are
  /// then on a model's last axis, and the samples are too many to list.
  virtual bool is_token_sequence() const { return false; }
  /// Whether it may pad its labels with -100, as PyTorch's data sets do.
  virtual bool may_pad() const { return false; }

  /// The model takes tokens, so input bytes are not to be scaled.
  virtual void expect_tokens() {}
  /// For the plan: what it does to the values in its files, if that could come as a surprise.
  virtual std::string describe_values() const { return ""; }
};

Registry<Dataset>& datasets();

}  // namespace dtrain::engine
