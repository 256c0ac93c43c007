#pragma once

#include "dtrain/engine/optim/update_rule.hpp"
#include "dtrain/engine/parallel/flat_parameters.hpp"

namespace dtrain::engine {

struct ParameterGroup {
  std::string label;  ///< Its patterns.
  Options options;    ///< Where the job sets it.
  std::shared_ptr<UpdateRule> rule;
  std::vector<size_t> members;  ///< Among the trainable parameters.
};

/// Reads the `optimizer` section: the groups that it lists, and then one of the remaining parameters.
std::vector<ParameterGroup> read_parameter_groups(const Options& options,
                                                  const std::vector<NamedParameter>& trainable,
                                                  const std::vector<std::string>& frozen);

}  // namespace dtrain::engine
