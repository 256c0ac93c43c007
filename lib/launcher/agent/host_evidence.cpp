#include "host_evidence.hpp"

#include <sys/statvfs.h>

#include <algorithm>

namespace dtrain::agent {

void HostEvidence::add_to(report::NodeEvidence& node) {
  node.oom_kills = std::max(resources_.oom_kills(), oom_kills_before_) - oom_kills_before_;
  node.memory_limit_bytes = resources_.memory_limit_bytes();
  node.kernel_lines = kernel_log_.faults();
  struct statvfs shm{};
  if (::statvfs("/dev/shm", &shm) == 0) {
    node.shm_size_bytes = shm.f_blocks * shm.f_frsize;
    node.shm_used_bytes = (shm.f_blocks - shm.f_bfree) * shm.f_frsize;
  }
}

}  // namespace dtrain::agent
