#include "dtrain/launcher/os/kernel_log.hpp"

#include <fcntl.h>

#include <array>

#include "dtrain/common/text.hpp"

namespace dtrain::os {

KernelLog::KernelLog() : log_(::open("/dev/kmsg", O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {
  ::lseek(log_.get(), 0, SEEK_END);
}

const std::vector<std::string>& KernelLog::faults() {
  constexpr size_t kMostFaults = 32;
  std::array<char, 8192> record;
  while (faults_.size() < kMostFaults) {
    const ssize_t size = ::read(log_.get(), record.data(), record.size());
    if (size < 0 && errno == EPIPE) continue;  // Older records were overwritten.
    if (size <= 0) break;
    std::string_view line(record.data(), size);
    line = line.substr(0, line.find('\n'));
    line.remove_prefix(line.find(';') + 1);
    if (line.contains("NVRM: Xid") || line.contains("Killed process")) {
      faults_.emplace_back(line);
    }
  }
  return faults_;
}

}  // namespace dtrain::os
