#pragma once

#include "dtrain/engine/losses/loss.hpp"
#include "dtrain/engine/losses/metrics.hpp"
#include "dtrain/engine/models/model.hpp"

namespace dtrain::engine {

/// A weighted sum of losses over the outputs and inner modules of a model and its teacher.
class Objective {
 public:
  struct Result {
    /// For each term, its factor times its sum over the samples. Divide by the totals of counts().
    Tensor sums;
    /// What metrics() compare, unless the model is training.
    Tree output, target;
  };

  /// What fit() should know of the data set.
  struct DataKind {
    bool token_sequence = false;
    bool may_pad = false;
  };

  /// Reads the `loss` key of `parent`: one loss or a list, or for a model that computes its own, none.
  /// `teacher` may be null.
  Objective(const Options& parent, std::shared_ptr<Model> model, std::shared_ptr<Model> teacher);

  /// Finds each term's class axis, and the metrics, from a batch. Call it before the first use. Throws
  /// UsageError.
  void fit(const Batch& batch, DataKind data);

  /// Runs a batch, and throws Error if it does not fit or its targets are out of range.
  void try_out(const Batch& batch) const;

  bool uses_teacher() const;
  const Metrics& metrics() const { return metrics_; }

  /// Runs the model, and the teacher without gradients, under autocast to `precision`.
  Result operator()(const Batch& batch, at::ScalarType precision) const;

  /// How much the batch counts in each term, if in any that is not just its number of samples.
  std::optional<Tensor> counts(const Batch& batch) const;

  int64_t terms() const { return std::ssize(terms_); }
  std::string describe() const;

 private:
  struct Source {
    std::string path;               ///< Such as "labels" or "teacher.layer2".
    std::string root = path;        ///< The data or the call that it comes from, such as "teacher(model)".
    Model::Tap* tap = nullptr;      ///< For an inner module.
    std::vector<std::string> keys;  ///< Down to the part that is wanted.
    bool is_whole = false;          ///< Otherwise it is the main_part() of that.
    /// It holds labels, as a mask does, with an axis of 1 where scores have theirs.
    bool has_class_axis = false;
    int64_t shift = 0;          ///< Positions to leave off axis 1: at its start, or if negative at its end.
    std::vector<Source> items;  ///< If it is a list of several.

    bool is_data() const { return root == "labels" || root == "inputs" || root == "batch"; }
  };
  struct Term {
    Options options;
    std::string name;
    std::shared_ptr<Loss> loss;
    double factor;
    Task task;
    Source input, target;
  };
  using Values = std::map<std::string, Tree>;

  void add_term(const Options& options);
  void add_own_loss(const Options& options);
  Source read_source(const Options& options, const std::string& key, const std::string& fallback) const;
  Source find_source(const Options& options, const std::string& key, const std::string& text) const;
  /// With the items of lists in their place.
  static std::vector<const Source*> sources_of(const Term& term);
  bool uses(std::string_view root) const;
  void keep_taps(const std::string& root, Values& values) const;
  static Values data_of(const Batch& batch);
  Values run_models(const Batch& batch, at::ScalarType precision) const;
  static void fit_term(Term& term, const Values& values, bool token_sequence);
  void choose_metrics(const Values& values, bool token_sequence);
  static Tree fetch(const Source& source, const Values& values);
  static Tensor evaluate(const Term& term, const Values& values, const Batch& batch);

  std::shared_ptr<Model> model_;
  std::shared_ptr<Model> teacher_;
  std::vector<Term> terms_;
  Metrics metrics_;
  Source scored_output_, scored_target_;
};

}  // namespace dtrain::engine
