#pragma once

#include <sys/types.h>

#include <map>
#include <set>
#include <vector>

#include "dtrain/common/channel.hpp"

namespace dtrain::agent {

/// What one slot's Python imported in its last cold start.
///
/// A wrapper may start several, in turn or at once. The one to load is the first that takes a step, and until
/// then the one whose imports took longest.
class ImportTrace {
 public:
  struct Program {
    channel::Interpreter interpreter;
    std::vector<channel::Imported> imports;
    double seconds = 0;  ///< That the imports took.
  };

  /// Returns whether the message bears on what to load, or when.
  bool add(pid_t sender, const channel::Up& message);
  /// A spare could go no further, so later imports are of no use.
  void cut(size_t imports);
  void begin_warm_attempt() {
    stepped_ = false;
    importing_.clear();
  }

  const Program& program() const { return chosen_; }
  bool is_importing() const { return !importing_.empty(); }
  /// In this attempt.
  bool stepped() const { return stepped_; }

 private:
  void add_import(pid_t sender, const channel::Imported& imported);
  void choose(pid_t sender);

  Program chosen_;
  pid_t chosen_pid_ = 0;
  std::map<pid_t, Program> others_;
  std::set<pid_t> importing_;
  bool is_settled_ = false;
  bool is_cut_ = false;
  bool stepped_ = false;
};

}  // namespace dtrain::agent
