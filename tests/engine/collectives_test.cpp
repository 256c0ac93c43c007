#include <netinet/in.h>
#include <sys/socket.h>

#include <barrier>
#include <future>

#include <ATen/ATen.h>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "catch.hpp"
#include "dtrain/common/unique_fd.hpp"
#include "dtrain/engine/collectives/group.hpp"

namespace dtrain::engine {
namespace {

using Catch::Matchers::ContainsSubstring;

int free_port() {
  const UniqueFd probe(::socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  REQUIRE(::bind(probe.get(), reinterpret_cast<sockaddr*>(&address), size) == 0);
  ::getsockname(probe.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin_port);
}

/// Runs a rank on a thread for each entry of `nodes`. Returns what each returned, or the error that it threw.
std::vector<std::string> run_ranks(const std::vector<int>& nodes, const ProcessGroupOptions& options,
                                   const std::function<std::string(Group&)>& work) {
  const int size = static_cast<int>(nodes.size());
  const int port = free_port();
  std::barrier joined(size);
  std::vector<std::future<std::string>> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.push_back(std::async(std::launch::async, [&, rank]() -> std::string {
      Watch watch;
      Group group({.rank = rank,
                   .size = size,
                   .node = nodes[rank],
                   .store_host = "127.0.0.1",
                   .store_port = port,
                   .hosts_store = rank == 0},
                  options, at::kCPU, watch);
      joined.arrive_and_wait();
      try {
        return work(group);
      } catch (const PeerError& error) {
        return channel::encode(error.report());
      }
    }));
  }
  std::vector<std::string> results;
  results.reserve(size);
  for (auto& rank : ranks) results.push_back(rank.get());
  return results;
}

/// The transport's name, or what went wrong.
std::string exercise(Group& group) {
  const int64_t size = group.size();
  const int64_t rank_sum = size * (size + 1) / 2;
  for (const int64_t count : {1, 17, 9001, 600'001}) {
    for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kDouble}) {
      const Tensor pattern = (at::arange(count * size) % 13).to(type);
      const Tensor sum = pattern * (group.rank() + 1);
      const Tensor sent = sum.clone();
      const Tensor part = at::empty({count}, type);
      const Tensor gathered = at::zeros_like(pattern);
      Work scatter = group.reduce_scatter(part, sum.clone());
      Work reduce = group.all_reduce(sum);
      Work broadcast = group.broadcast(sent, group.size() - 1);
      scatter.wait();
      group.all_gather(gathered, part).wait();
      broadcast.wait();
      reduce.wait();
      if (!sum.equal(pattern * rank_sum) || !gathered.equal(sum) || !sent.equal(pattern * size)) {
        return fmt::format("wrong for {}", Tree(pattern).describe());
      }
    }
  }
  group.total(at::zeros({1}));
  return group.transport_name();
}

TEST_CASE("every transport gives the same collectives") {
  const auto all = [](size_t count, const char* name) { return std::vector<std::string>(count, name); };
  CHECK(run_ranks({0, 0}, {}, exercise) == all(2, "shared memory"));
  CHECK(run_ranks({0, 0, 0}, {}, exercise) == all(3, "shared memory"));
  CHECK(run_ranks({0, 0}, {.backend = "gloo"}, exercise) == all(2, "Gloo"));
  CHECK(run_ranks({0, 1}, {}, exercise) == all(2, "Gloo"));
  CHECK(run_ranks({0, 0, 1, 2, 2}, {}, exercise) == all(5, "shared memory and Gloo"));
}

TEST_CASE("a collective is waited for alone") {
  for (const char* backend : {"auto", "gloo"}) {
    std::promise<void> first_is_done;
    const auto results = run_ranks({0, 0}, {.backend = backend}, [&](Group& group) {
      const Tensor first = at::ones({1});
      const Tensor second = at::ones({1});
      Work early = group.all_reduce(first);
      if (group.rank() == 0) {
        Work late = group.all_reduce(second);
        early.wait();
        first_is_done.set_value();  // Only now does rank 1 start the second.
        late.wait();
      } else {
        early.wait();
        first_is_done.get_future().wait();
        group.all_reduce(second).wait();
      }
      return std::to_string((first + second).item<int>());
    });
    CHECK(results == std::vector<std::string>{"4", "4"});
  }
}

TEST_CASE("shared memory names a rank that has left, or that is in another collective") {
  const auto left = run_ranks({0, 0}, {}, [](Group& group) {
    if (group.rank() == 0) group.total(at::zeros({1}));
    return "";
  });
  CHECK_THAT(left[0], ContainsSubstring(R"("failure":"lost-peer")") && ContainsSubstring(R"("peer":1)"));
  const auto mismatched = run_ranks({0, 0}, {}, [](Group& group) {
    group.total(at::zeros({1 + group.rank()}));
    return "";
  });
  CHECK_THAT(mismatched[0], ContainsSubstring(R"("failure":"mismatch")"));
}

}  // namespace
}  // namespace dtrain::engine
