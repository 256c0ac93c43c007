#pragma once

#include "dtrain/engine/models/model.hpp"

namespace dtrain::engine {

/// A module whose parameters are gathered together.
struct Block {
  std::string name;
  Model* module;
};

/// The outermost modules that have parameters and that `patterns` cover. With no patterns, those that are
/// items of a list, as transformer.h.0 and layer1.0 are.
std::vector<Block> find_blocks(Model& model, const std::vector<std::string>& patterns);

}  // namespace dtrain::engine
