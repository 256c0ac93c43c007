#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace dtrain::os {

/// The limits that this process runs under, from cgroup v1 or v2 and from the host.
class Resources {
 public:
  /// Reads /proc and /sys under `root`.
  explicit Resources(std::filesystem::path root = "/");

  /// The tightest CPU quota, rounded up to whole CPUs; nothing without one.
  std::optional<int> cpu_quota() const;
  uint64_t memory_limit_bytes() const;
  /// What could be allocated before something is killed. Cached files count as free.
  uint64_t memory_available_bytes() const;
  /// How often the OOM killer has struck: in this cgroup if it keeps count, else on the host.
  uint64_t oom_kills() const;

 private:
  std::filesystem::path root_;
  /// This process's cgroup and its ancestors, innermost first.
  std::vector<std::filesystem::path> cpu_groups_;
  std::vector<std::filesystem::path> memory_groups_;
};

/// The CPUs that this process may run on.
std::vector<int> allowed_cpus();
/// Their number, or the quota if that is less.
int usable_cpus();
/// For this thread, and all that it starts. Allocates nothing. Returns false, with errno set, on failure.
bool bind_to_cpus(const std::vector<int>& cpus);

/// Reads the kernel's "0-3,8" form.
std::vector<int> parse_cpu_list(std::string_view text);

}  // namespace dtrain::os
