#pragma once

#include <string>
#include <vector>

#include "dtrain/common/unique_fd.hpp"

namespace dtrain::os {

/// What the kernel logs from now on. Stays empty for a user who may not read it.
class KernelLog {
 public:
  KernelLog();

  /// The lines about GPU faults (Xid) and OOM kills so far, up to a few dozen.
  const std::vector<std::string>& faults();

 private:
  UniqueFd log_;
  std::vector<std::string> faults_;
};

}  // namespace dtrain::os
