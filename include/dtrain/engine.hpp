#pragma once

// All that a worker of your own needs: see docs/cpp-api.md.

#include "dtrain/engine/core/fingerprint.hpp"
#include "dtrain/engine/core/random.hpp"
#include "dtrain/engine/data/dataset.hpp"
#include "dtrain/engine/data/transforms.hpp"
#include "dtrain/engine/losses/loss.hpp"
#include "dtrain/engine/models/batch_norm.hpp"
#include "dtrain/engine/models/layers.hpp"
#include "dtrain/engine/worker/worker.hpp"
