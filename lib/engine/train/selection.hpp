#pragma once

// What evaluations decide: the best weights, an early stop, and a rate that waits for a plateau.

#include "dtrain/engine/train/job.hpp"
#include "state.hpp"

namespace dtrain::engine {

/// Brings a state in line with what may have changed in the job since it was saved.
void adapt(State& state, const Job& job);

/// Whether best.safetensors should now get the weights that have just been evaluated.
bool is_best(const Evaluation& evaluation, const State& state, const Job& job);

/// Takes in the evaluation that follows state.step, once any best weights are safe.
void observe(const Evaluation& evaluation, State& state, const Job& job);

bool stopped_early(const State& state, const Job& job);
bool is_finished(const State& state, const Job& job);

}  // namespace dtrain::engine
