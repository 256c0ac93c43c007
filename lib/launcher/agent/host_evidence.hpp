#pragma once

#include "dtrain/launcher/os/kernel_log.hpp"
#include "dtrain/launcher/os/resources.hpp"
#include "dtrain/launcher/report/diagnosis/evidence.hpp"

namespace dtrain::agent {

/// What the host has to say about a failure, counted from when this object was made.
class HostEvidence {
 public:
  HostEvidence() : oom_kills_before_(resources_.oom_kills()) {}

  void add_to(report::NodeEvidence& node);

 private:
  os::Resources resources_;
  os::KernelLog kernel_log_;
  uint64_t oom_kills_before_;
};

}  // namespace dtrain::agent
