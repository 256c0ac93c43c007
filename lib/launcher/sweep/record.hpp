#pragma once

#include "dtrain/common/unique_fd.hpp"
#include "plan.hpp"

namespace dtrain::sweep {

/// A sweep's folder, which one process at a time may use. All of these throw Error.
class TrialRecord {
 public:
  explicit TrialRecord(const Plan& plan);

  /// Every trial of the plan. One that did not finish and was not stopped early is waiting.
  std::vector<Trial> load() const;
  /// Gives a trial an empty folder, so that nothing of an unfinished try is resumed.
  void prepare(size_t index) const;
  void save(size_t index, const Trial& trial) const;

 private:
  const Plan& plan_;
  UniqueFd lock_;
};

}  // namespace dtrain::sweep
