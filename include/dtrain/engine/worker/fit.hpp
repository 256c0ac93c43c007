#pragma once

#include "dtrain/common/channel.hpp"
#include "dtrain/engine/train/training.hpp"

namespace dtrain::engine {

struct FitResult {
  int status = 0;                             ///< What a worker would exit with.
  std::optional<channel::Exception> failure;  ///< The launcher has not been told of it.
  std::filesystem::path output;
  TrainingResult outcome;
};

/// Trains within a program that goes on afterwards, with its signal handlers as they were. Call it on the
/// main thread. `round` counts the calls before. If it `may_regroup`, a new process can reach this call
/// without the other ranks' help.
FitResult fit(const JobSource& source, int round, bool may_regroup);

}  // namespace dtrain::engine
