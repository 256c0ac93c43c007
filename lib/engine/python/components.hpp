#pragma once

// The engine's components that stand for Python objects.

#include "bridge.hpp"
#include "dtrain/engine/data/data.hpp"
#include "dtrain/engine/losses/loss.hpp"
#include "dtrain/engine/models/model.hpp"

namespace dtrain::engine::python {

std::shared_ptr<Model> read_model(const Options& options);
std::shared_ptr<Loss> read_loss(const Options& options);
std::shared_ptr<Dataset> read_dataset(const Options& options);
std::shared_ptr<Transform> read_transform(const Options& options);

/// `object` is one of dtrain/_engine/losses.py.
std::shared_ptr<Loss> wrap_loss(Object object);

/// See Interpreter::add_pipeline.
void add_pipeline(Split& split, const Options& options, const Options& training);

}  // namespace dtrain::engine::python
