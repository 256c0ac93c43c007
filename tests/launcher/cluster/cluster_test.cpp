#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <fmt/ranges.h>

#include "dtrain/common/text.hpp"
#include "dtrain/launcher/cluster/hosts.hpp"
#include "dtrain/launcher/cluster/schedulers.hpp"

namespace dtrain::cluster {
namespace {

using Catch::Matchers::ContainsSubstring;
using namespace std::string_view_literals;

/// The flags that `dtrain launch FLAGS` ends up with.
std::string flags_under(const os::Environment& environment, std::string_view flags) {
  const auto pieces = words(flags);
  options::CommandLine line(std::vector<std::string>(pieces.begin(), pieces.end()), environment);
  if (is_slurm_task(environment)) apply_slurm(line, environment);
  apply_kubernetes(line, environment);
  return fmt::to_string(fmt::join(line.words(), " "));
}

os::Environment slurm_step(const char* nodes, const char* tasks) {
  return {{"SLURM_JOB_ID", "100"},
          {"SLURM_STEP_ID", "0"},
          {"SLURM_STEP_NODELIST", "127.0.0.[4-5]"},
          {"SLURM_STEP_NUM_NODES", nodes},
          {"SLURM_STEP_NUM_TASKS", tasks},
          {"SLURM_NODEID", "1"},
          {"SLURM_JOB_NUM_NODES", "9"},
          {"SLURM_GPUS_ON_NODE", "8"}};
}

}  // namespace

TEST_CASE("the nodes of a compressed list") {
  using Names = std::vector<std::string>;
  CHECK(slurm_nodes("gpu7") == Names{"gpu7"});
  CHECK(slurm_nodes("a,b") == Names{"a", "b"});
  CHECK(slurm_nodes("gpu-[009-010,012],login1") == Names{"gpu-009", "gpu-010", "gpu-012", "login1"});
  CHECK(slurm_nodes("r[2,4]-n[9-10].ib") == Names{"r2-n9.ib", "r2-n10.ib", "r4-n9.ib", "r4-n10.ib"});
  for (const char* bad : {"gpu[1", "gpu[]", "gpu[2-1]", "a[0-999]b[0-999]", "a[0-4294967295]"}) {
    CHECK_THROWS_WITH(slurm_nodes(bad), ContainsSubstring("SLURM_STEP_NODELIST"));
  }
}

TEST_CASE("a Slurm step supplies what the flags leave out") {
  const os::Environment step = slurm_step("2", "2");
  CHECK(flags_under(step, "") ==
        "--nproc-per-node=8 --nnodes=2 --node-rank=1 --master-addr=127.0.0.4 --master-port=20700 "
        "--rdzv-id=slurm-100.0 --");
  CHECK(flags_under(
            step, "--nnodes 1:2 --nproc_per_node 3 --rdzv_backend c10d --rdzv_endpoint head:1 --rdzv_id 5") ==
        "--nproc-per-node=3 --nnodes=1:2 --rdzv-backend=c10d --rdzv-endpoint=head:1 --rdzv-id=5 --");
  CHECK_THAT(flags_under(step, "--rdzv-backend c10d"), ContainsSubstring("--rdzv-endpoint=127.0.0.4:20700"));
}

TEST_CASE("a one-node command inside a larger allocation stays on one node") {
  CHECK(flags_under({{"SLURM_JOB_NUM_NODES", "9"}, {"SLURM_JOB_NODELIST", "n[1-9]"}, {"SLURM_NODEID", "0"}},
                    "") == "--");
  CHECK(flags_under(slurm_step("1", "1"), "") == "--nproc-per-node=8 --");
  CHECK(flags_under(slurm_step("2", "2"), "--nnodes 1") == "--nproc-per-node=8 --nnodes=1 --");
  CHECK(flags_under(slurm_step("2", "2"), "--standalone") == "--nproc-per-node=8 --standalone --");
}

TEST_CASE("several launchers on a node are refused, unless the flags count on them") {
  CHECK_THROWS_WITH(flags_under(slurm_step("2", "16"), "--nnodes 2"),
                    ContainsSubstring("16 launchers on 2 nodes") && ContainsSubstring("--ntasks-per-node=1"));
  CHECK_THAT(flags_under(slurm_step("2", "16"), "--nnodes 16"), ContainsSubstring("--master-addr"));
}

TEST_CASE("an Indexed Job's pod takes its index as its node rank, unless Kubeflow gives one") {
  CHECK(flags_under({{"JOB_COMPLETION_INDEX", "3"}}, "--nnodes 4") == "--nnodes=4 --node-rank=3 --");
  CHECK(flags_under({{"JOB_COMPLETION_INDEX", "3"}, {"PET_NNODES", "4"}, {"PET_NODE_RANK", "1"}}, "") ==
        "--nnodes=4 --node-rank=1 --");
  CHECK(flags_under({{"JOB_COMPLETION_INDEX", "3"}}, "") == "--");
}

TEST_CASE("a hostfile reads the same however it was saved") {
  const std::vector<Host> clean{{"gpu-01", 8}, {"me@gpu-02", 4}};
  for (const char* text :
       {"gpu-01 slots=8\nme@gpu-02 slots=4\n", "gpu-01 slots=8\r\nme@gpu-02 slots=4",
        "gpu-01 slots=8\rme@gpu-02 slots=4\r", "\xEF\xBB\xBFgpu-01 slots=8\nme@gpu-02 slots=4\n",
        "gpu-01:8\nme@gpu-02:4\n", "# rack 1\n\n  gpu-01\tslots=8  # new\n\t\nme@gpu-02 \t Slots = 4\n\n"}) {
    CHECK(parse_hostfile(text, "hosts") == clean);
  }
  CHECK(parse_host_list("gpu-01:8, me@gpu-02:4") == clean);
  CHECK(parse_host_list("[::1]:2,fe80::1,c") == std::vector<Host>{{"::1", 2}, {"fe80::1"}, {"c"}});
}

TEST_CASE("a bad hostfile is refused with its line") {
  for (const auto& [text, message] : std::vector<std::pair<std::string_view, const char*>>{
           {"a slots=1\n\nA slots=2", "hosts:3: A is already on line 1"},
           {"a slots=0", "hosts:1: a has '0' slots"},
           {"a slots=2 max_slots=4", "hosts:1: a has '2 max_slots=4' slots"},
           {"a 4", "hosts:1: cannot read 'a 4'"},
           {"-oProxyCommand=x slots=1", "hosts:1: '-oProxyCommand=x' is not a host name"},
           {"a;b slots=1", "is not a host name"},
           {"# nothing\n", "hosts names no host"},
           {"\xFF\xFE"
            "a\0"sv,
            "hosts is not UTF-8"}}) {
    CHECK_THROWS_WITH(parse_hostfile(text, "hosts"), ContainsSubstring(message));
  }
}

}  // namespace dtrain::cluster
