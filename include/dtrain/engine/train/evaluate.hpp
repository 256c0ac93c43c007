#pragma once

#include "dtrain/engine/collectives/group.hpp"
#include "dtrain/engine/data/loader.hpp"
#include "dtrain/engine/train/trainable.hpp"

namespace dtrain::engine {

/// Counts each sample of the split once, on some rank, and gives every rank the same result.
/// Gives all of them nothing if `give_up` turns true on any. If the model has collectives in it, all must
/// run every batch `in_step`.
std::optional<Evaluation> evaluate(Trainable& trainable, const Split& split, Loader::Settings loading,
                                   Group& group, const std::function<bool()>& give_up, bool in_step = false);

/// See Objective::fit.
void fit_objective(Objective& objective, const Split& split);

/// Runs a split's first and extreme samples through the objective, so that what does not fit is a mistake in
/// the job. `where` names the split. Throws UsageError.
void try_samples(const Objective& objective, const Split& split, const std::string& where);

}  // namespace dtrain::engine
