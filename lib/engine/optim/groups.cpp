#include "dtrain/engine/optim/groups.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include "dtrain/common/suggestions.hpp"
#include "dtrain/engine/config/patterns.hpp"

namespace dtrain::engine {
namespace {

/// Deals the trainable parameters out to groups.
class GroupAssigner {
 public:
  GroupAssigner(const std::vector<NamedParameter>& trainable, const std::vector<std::string>& frozen)
      : frozen_(frozen), owners_(trainable.size()) {
    for (const NamedParameter& parameter : trainable) names_.push_back(parameter.name);
  }

  std::vector<size_t> take(const Options& group, const std::vector<std::string>& patterns) {
    std::vector<size_t> members;
    for (const std::string& pattern : patterns) {
      check(group, pattern);
      for (size_t i = 0; i < names_.size(); ++i) {
        if (!covers(pattern, names_[i]) || owners_[i] == group.name()) continue;
        if (!owners_[i].empty()) {
          group.refuse("params", fmt::format("{} is also in {}; a parameter can be in one group only",
                                             names_[i], owners_[i]));
          break;
        }
        owners_[i] = group.name();
        members.push_back(i);
      }
    }
    return members;
  }

  std::vector<size_t> rest() const {
    std::vector<size_t> members;
    for (size_t i = 0; i < owners_.size(); ++i) {
      if (owners_[i].empty()) members.push_back(i);
    }
    return members;
  }

 private:
  void check(const Options& group, const std::string& pattern) const {
    const auto covered = [&](const std::string& name) { return covers(pattern, name); };
    const bool no_model = names_.empty() && frozen_.empty();
    if (no_model || std::ranges::any_of(names_, covered)) return;
    if (pattern.starts_with("teacher") || std::ranges::any_of(frozen_, covered)) {
      group.refuse("params",
                   fmt::format("{:?} matches only frozen weights, so it would train nothing", pattern));
    } else {
      group.refuse("params", fmt::format("{:?} matches no parameter; {}", pattern, suggest(pattern, names_)));
    }
  }

  std::vector<std::string> names_;
  const std::vector<std::string>& frozen_;
  std::vector<std::string> owners_;
};

}  // namespace

std::vector<ParameterGroup> read_parameter_groups(const Options& options,
                                                  const std::vector<NamedParameter>& trainable,
                                                  const std::vector<std::string>& frozen) {
  const auto rule = update_rules().make(options);
  if (!rule) return {};
  GroupAssigner assigner(trainable, frozen);
  std::vector<ParameterGroup> groups;
  for (const Options& item : options.sections("groups")) {
    const auto patterns = item.texts("params", /*required=*/true);
    groups.push_back({fmt::format("{}", fmt::join(patterns, ", ")), item, rule->with(item),
                      assigner.take(item, patterns)});
  }
  if (groups.empty() || !assigner.rest().empty()) {
    groups.push_back({groups.empty() ? "all" : "the rest", options, rule, assigner.rest()});
  }
  return groups;
}

}  // namespace dtrain::engine
