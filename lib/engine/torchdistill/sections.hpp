#pragma once

// The parts of a job file, each from its part of the configuration.

#include "source.hpp"

namespace dtrain::engine::torchdistill {

/// A job's data set, from the entry that a loader names.
Json read_data_set(const Entry& datasets, const Entry& loader);
/// Says of the others that they are left out.
void note_unused_data_sets(const Entry& datasets, const std::set<std::string>& used);

/// A student or a teacher.
class Network {
 public:
  Network(const Entry& entry, bool is_teacher);

  /// Refuses a module that its family does not have. Others are checked when the job is.
  std::string module(const Entry& path);
  /// Whether those are its first modules, in the order in which it runs them.
  bool begins_with(const std::vector<std::string>& modules) const;
  bool has_nothing_but(const std::vector<std::string>& modules) const;

  /// After all its modules have been named, since a built-in model does not have every one.
  Json section() const;

 private:
  void choose_family();
  bool has_published_weights() const;

  Entry entry_;
  Component component_;
  bool is_teacher_;
  std::string python_type_;
  std::vector<std::string> modules_;  ///< Its own children; empty if they are not known.
  int resnet_depth_ = 0;              ///< 0 unless the built-in ResNet computes the same.
};

/// What a stage does with a network.
struct Role {
  std::string root;                ///< "model" or "teacher".
  std::vector<std::string> hooks;  ///< As "layer2:output".
  std::string last_module;         ///< Where `sequential` cuts it short.

  /// The job's name for a hooked value. Refuses one that has no hook.
  std::string source(const Entry& path, const Entry& side) const;
  std::string source(std::string_view hook) const;
};

/// The job's `loss`. `teacher` has no hooks if there is none.
Json read_criterion(const Entry& criterion, const Role& student, const Role& teacher, double batch_size);

/// Everything of the job but its models.
Json read_training(const Entry& root, Network& student, Network* teacher);

}  // namespace dtrain::engine::torchdistill
