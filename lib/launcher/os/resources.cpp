#include "dtrain/launcher/os/resources.hpp"

#include <sched.h>

#include "dtrain/common/files.hpp"
#include "dtrain/common/text.hpp"

namespace dtrain::os {
namespace {

namespace fs = std::filesystem;

std::optional<uint64_t> number_in(const fs::path& file) {
  return parse_number<uint64_t>(read_file(file).value_or(""));
}

/// The number after `key` in a file of "key number" lines.
std::optional<uint64_t> field_in(const fs::path& file, std::string_view key) {
  const std::string text = read_file(file).value_or("");
  for (const std::string_view line : split(text, '\n')) {
    if (!line.starts_with(key)) continue;
    if (const auto fields = words(line); fields.size() > 1 && fields[0] == key) {
      return parse_number<uint64_t>(fields[1]);
    }
  }
  return std::nullopt;
}

/// In a container the inner folders may not exist, and the top of the mount is the container's own group.
std::vector<fs::path> groups_of(const fs::path& root, std::string_view memberships,
                                std::string_view controller) {
  fs::path mount;
  fs::path group;
  for (const std::string_view line : split(memberships, '\n')) {
    const auto parts = split_once(line.substr(line.find(':') + 1), ':');
    if (!parts) continue;
    const auto controllers = split(parts->first, ',');
    const bool version_1 = std::ranges::contains(controllers, controller);
    if (!version_1 && !controllers.empty()) continue;
    mount = root / "sys/fs/cgroup" / (version_1 ? controller : "");
    group = fs::path(parts->second).relative_path();
    if (version_1) break;
  }
  std::vector<fs::path> groups;
  for (; !group.empty(); group = group.parent_path()) groups.push_back(mount / group);
  if (!mount.empty()) groups.push_back(mount);
  return groups;
}

std::optional<int> cpu_quota_of(const fs::path& group) {
  auto quota = number_in(group / "cpu.cfs_quota_us");
  auto period = number_in(group / "cpu.cfs_period_us");
  const std::string maximum = read_file(group / "cpu.max").value_or("");
  if (const auto fields = words(maximum); fields.size() == 2) {
    quota = parse_number<uint64_t>(fields[0]);
    period = parse_number<uint64_t>(fields[1]);
  }
  if (!quota || period.value_or(0) == 0) return std::nullopt;
  return static_cast<int>((*quota + *period - 1) / *period);
}

std::optional<uint64_t> memory_limit_of(const fs::path& group) {
  const auto limit = number_in(group / "memory.max");
  return limit ? limit : number_in(group / "memory.limit_in_bytes");
}

uint64_t unreclaimable_bytes(const fs::path& group) {
  const auto sum = [&](std::initializer_list<const char*> keys) {
    uint64_t bytes = 0;
    for (const char* key : keys) bytes += field_in(group / "memory.stat", key).value_or(0);
    return bytes;
  };
  return std::max(sum({"anon", "shmem"}), sum({"total_rss", "total_shmem"}));
}

}  // namespace

Resources::Resources(fs::path root) : root_(std::move(root)) {
  const std::string memberships = read_file(root_ / "proc/self/cgroup").value_or("");
  cpu_groups_ = groups_of(root_, memberships, "cpu");
  memory_groups_ = groups_of(root_, memberships, "memory");
}

std::optional<int> Resources::cpu_quota() const {
  std::optional<int> tightest;
  for (const fs::path& group : cpu_groups_) {
    if (const auto quota = cpu_quota_of(group)) tightest = std::min(*quota, tightest.value_or(*quota));
  }
  return tightest;
}

uint64_t Resources::memory_limit_bytes() const {
  uint64_t limit = field_in(root_ / "proc/meminfo", "MemTotal:").value_or(0) * 1024;
  for (const fs::path& group : memory_groups_) {
    limit = std::min(limit, memory_limit_of(group).value_or(limit));
  }
  return limit;
}

uint64_t Resources::memory_available_bytes() const {
  uint64_t available = field_in(root_ / "proc/meminfo", "MemAvailable:").value_or(0) * 1024;
  for (const fs::path& group : memory_groups_) {
    if (const auto limit = memory_limit_of(group)) {
      available = std::min(available, *limit - std::min(*limit, unreclaimable_bytes(group)));
    }
  }
  return available;
}

uint64_t Resources::oom_kills() const {
  for (const fs::path& group : memory_groups_) {
    for (const char* file : {"memory.events", "memory.oom_control"}) {
      if (const auto kills = field_in(group / file, "oom_kill")) return *kills;
    }
  }
  return field_in(root_ / "proc/vmstat", "oom_kill").value_or(0);
}

std::vector<int> allowed_cpus() {
  cpu_set_t set;
  CPU_ZERO(&set);
  ::sched_getaffinity(0, sizeof set, &set);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

int usable_cpus() {
  const int allowed = static_cast<int>(allowed_cpus().size());
  return std::clamp(Resources().cpu_quota().value_or(allowed), 1, allowed);
}

bool bind_to_cpus(const std::vector<int>& cpus) {
  cpu_set_t set{};
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  return ::sched_setaffinity(0, sizeof set, &set) == 0;
}

std::vector<int> parse_cpu_list(std::string_view text) {
  std::vector<int> cpus;
  for (const std::string_view range : split(trim(text), ',')) {
    const auto [first, last] = split_once(range, '-').value_or(std::pair(range, range));
    const int end = parse_number<int>(last).value_or(-1);
    for (int cpu = parse_number<int>(first).value_or(0); cpu <= end; ++cpu) cpus.push_back(cpu);
  }
  return cpus;
}

}  // namespace dtrain::os
