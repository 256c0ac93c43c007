#include <fstream>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "dtrain/launcher/os/endpoint.hpp"
#include "dtrain/launcher/os/gpus.hpp"
#include "dtrain/launcher/os/resources.hpp"
#include "scratch_folder.hpp"

namespace dtrain::os {
namespace {

using Cpus = std::vector<int>;

struct FakeRoot : testing::ScratchFolder {
  void put(const std::string& name, const std::string& text) const {
    create_directories((*this / name).parent_path());
    std::ofstream(*this / name) << text << '\n';
  }
};

}  // namespace

TEST_CASE("cgroup v2 limits are the tightest on the way up") {
  const FakeRoot root;
  root.put("proc/self/cgroup", "0::/slurm/job/step");
  root.put("proc/meminfo", "MemTotal: 8000 kB\nMemAvailable: 6000 kB");
  root.put("sys/fs/cgroup/slurm/job/step/cpu.max", "max 100000");
  root.put("sys/fs/cgroup/slurm/job/step/memory.max", "max");
  root.put("sys/fs/cgroup/slurm/job/step/memory.events", "oom 5\noom_kill 2\noom_group_kill 0");
  root.put("sys/fs/cgroup/slurm/job/cpu.max", "250000 100000");
  root.put("sys/fs/cgroup/slurm/job/memory.max", "1000");
  root.put("sys/fs/cgroup/slurm/job/memory.stat", "anon 300\nfile 600\nshmem 100");
  root.put("sys/fs/cgroup/slurm/cpu.max", "800000 100000");
  const Resources resources(root.path());
  CHECK(resources.cpu_quota() == 3);
  CHECK(resources.memory_limit_bytes() == 1000);
  CHECK(resources.memory_available_bytes() == 600);
  CHECK(resources.oom_kills() == 2);
}

TEST_CASE("in a cgroup v1 container the top of each mount is the container's group") {
  const FakeRoot root;
  root.put("proc/self/cgroup", "5:cpuset:/\n4:memory:/docker/ab\n3:cpu,cpuacct:/docker/ab\n0::/");
  root.put("proc/meminfo", "MemTotal: 8000 kB");
  root.put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000");
  root.put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  root.put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
  root.put("sys/fs/cgroup/memory/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 7");
  CHECK(Resources(root.path()).cpu_quota() == 1);
  CHECK(Resources(root.path()).memory_limit_bytes() == 8000 * 1024);
  CHECK(Resources(root.path()).oom_kills() == 7);
  root.put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  CHECK_FALSE(Resources(root.path()).cpu_quota());
}

TEST_CASE("each NUMA binding picks its CPUs") {
  // One socket of two nodes. Each node has four cores of two threads, in two cache complexes.
  const FakeRoot root;
  for (int cpu = 0; cpu < 16; ++cpu) {
    const std::string folder = fmt::format("sys/devices/system/cpu/cpu{}/", cpu);
    const int core = cpu % 8;
    root.put(folder + "topology/physical_package_id", "0");
    root.put(folder + "topology/thread_siblings_list", fmt::format("{},{}", core, core + 8));
    root.put(folder + "cache/index0/shared_cpu_list", fmt::format("{},{}", core, core + 8));
    root.put(folder + "cache/index1/shared_cpu_list", fmt::format("{}-{}", core / 2 * 2, core / 2 * 2 + 1));
  }
  root.put("sys/devices/system/node/node0/cpulist", "0-3,8-11");
  root.put("sys/devices/system/node/node1/cpulist", "4-7,12-15");
  root.put("sys/bus/pci/devices/near/numa_node", "-1");
  root.put("sys/bus/pci/devices/far/numa_node", "1");
  const std::vector<Gpu> gpus{{"", "near"}, {"", "far"}, {"", "far"}, {"", "far"}};
  const auto bound = [&](NumaBinding binding, size_t gpu, const char* allowed = "0-15") {
    return cpus_near_gpu(binding, gpus, gpu, parse_cpu_list(allowed), root.path());
  };
  CHECK(bound(NumaBinding::kNode, 0, "1-9") == Cpus{1, 2, 3, 8, 9});
  CHECK(bound(NumaBinding::kSocket, 1, "2-5") == Cpus{2, 3, 4, 5});
  CHECK(bound(NumaBinding::kExclusive, 1) == Cpus{4, 5, 12, 13});
  CHECK(bound(NumaBinding::kExclusive, 3) == Cpus{7, 15});
  CHECK(bound(NumaBinding::kCoreComplex, 2) == Cpus{6, 7, 14, 15});
  CHECK(bound(NumaBinding::kCoreComplex, 1, "5-15") == Cpus{6, 7, 14, 15});
  CHECK_THROWS_WITH(bound(NumaBinding::kNode, 1, "0-3"),
                    Catch::Matchers::ContainsSubstring("may use no CPU"));
  CHECK_THROWS_WITH(bound(NumaBinding::kExclusive, 1, "4-5"),
                    Catch::Matchers::ContainsSubstring("3 GPUs share 2 cores"));
}

TEST_CASE("endpoints") {
  CHECK(parse_endpoint(" gpu-01:80 ", 1) == Endpoint{"gpu-01", 80});
  CHECK(parse_endpoint("gpu-01", 1) == Endpoint{"gpu-01", 1});
  CHECK(parse_endpoint("[fe80::1%eth0]:80", 1).value().text() == "[fe80::1%eth0]:80");
  CHECK(parse_endpoint("[::1]", 1) == parse_endpoint("::1", 1));
  CHECK_FALSE(parse_endpoint("gpu-01", std::nullopt));
  for (const char* bad : {"", ":80", "a:", "a:65536", "a:x", "[::1", "[", "a b:1", "http://a:1"}) {
    CHECK_FALSE(parse_endpoint(bad, 1));
  }
}

}  // namespace dtrain::os
