#include <algorithm>
#include <cstring>
#include <random>

#include <catch2/catch_test_macros.hpp>
#include <fmt/format.h>

#include "dtrain/common/error.hpp"
#include "launcher/state/commit_schedule.hpp"
#include "launcher/state/part_check.hpp"
#include "launcher/state/parts.hpp"

namespace dtrain::state {
namespace {

/// What a node has once its own ranks have committed, and perhaps it has mirrored the node before.
std::set<Part> parts_on(int node, int nodes, int workers, bool mirrored) {
  std::set<Part> parts;
  for (int local = 0; local < workers; ++local) {
    parts.insert({true, local, workers});
    parts.insert({false, node * workers + local, nodes * workers});
    if (mirrored) parts.insert({false, (node + nodes - 1) % nodes * workers + local, nodes * workers});
  }
  return parts;
}

std::string file_of(std::string_view type, std::string_view data) {
  const std::string header =
      fmt::format(R"({{"x":{{"dtype":"{}","data_offsets":[0,{}]}}}})", type, data.size());
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + std::string(data);
}

}  // namespace

TEST_CASE("whenever one node is lost, the rest have a whole commit and can give each rank its parts") {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  const Commit before{10, "a.0"};
  const Commit latest{12, "a.0"};
  for (int round = 0; round < 500; ++round) {
    const int nodes = 2 + below(4);
    const int workers = 1 + below(3);
    const int lost = below(nodes);
    Holdings holdings(nodes);
    std::set<Part> left;
    for (int node = 0; node < nodes; ++node) {
      if (node == lost) continue;
      holdings[node].push_back(Holding::of(before, parts_on(node, nodes, workers, true)));
      if (below(4) == 0) continue;
      std::set<Part> parts = parts_on(node, nodes, workers, below(2) == 0);
      holdings[node].push_back(Holding::of(latest, parts));
      left.merge(parts);
    }
    const Commit expected = std::cmp_equal(left.size(), (nodes + 1) * workers) ? latest : before;
    REQUIRE(choose(holdings).commit == expected);

    const bool resized = below(2) == 0;
    const auto found =
        sources(holdings, expected, lost, lost * workers, workers, nodes * workers + (resized ? 1 : 0));
    REQUIRE(std::ssize(found) == workers + (resized ? nodes * workers : workers));
    for (const auto& [part, node] : found) {
      const Holding& holding = *std::ranges::find(holdings[node], expected, &Holding::commit);
      REQUIRE(
          (part.shared ? holding.shared == part.count : std::ranges::count(holding.own, part.index) == 1));
    }
  }
}

TEST_CASE("two attempts' parts of one step make no commit") {
  const Choice choice = choose({{Holding::of({5, "a.0"}, parts_on(0, 2, 1, false))},
                                {Holding::of({5, "a.1"}, parts_on(1, 2, 1, false))}});
  CHECK_FALSE(choice.commit);
  CHECK(choice.missing == "rank-0-of-2.safetensors");
}

TEST_CASE("only the exact names of commits and parts are read") {
  CHECK(Commit::parse("step-000000412-5f0c2a9e.3") == Commit{412, "5f0c2a9e.3"});
  CHECK(Part::parse("shared-1-of-2.safetensors") == Part{true, 1, 2});
  for (const char* name : {"step-412-a.0", "step-000000412-../x", "checkpoint-500"}) {
    CHECK_FALSE(Commit::parse(name));
  }
  for (const char* name :
       {"rank-2-of-2.safetensors", "rank-0-of-1.safetensors.draft", "rank-00-of-1.safetensors"}) {
    CHECK_FALSE(Part::parse(name));
  }
}

TEST_CASE("commits are spaced by their cost, and further while they are missed") {
  CommitSchedule schedule;
  CHECK(schedule.next_step(CommitSchedule::Round::kKept, {7, 0.001, 0, 2}) == 8);
  CHECK(schedule.next_step(CommitSchedule::Round::kKept, {0, 0.5, 0, 0.5}) == 100);
  CHECK(schedule.next_step(CommitSchedule::Round::kKept, {0, 0, 1, 0.5}) == 8);
  CHECK(schedule.next_step(CommitSchedule::Round::kKept, {0, 0.5, 0, 0.5, 1.0 / 64}) == 16);
  const int64_t first = schedule.next_step(CommitSchedule::Round::kMissed, {0, 0, 0, 0.001});
  CHECK(schedule.next_step(CommitSchedule::Round::kMissed, {0, 0, 0, 0.001}) == 2 * first);
}

TEST_CASE("a number that is not finite is found in any place and type") {
  struct Type {
    const char* name;
    size_t width;
    uint64_t largest;  // The next bit pattern is infinity.
  };
  for (const Type& type : {Type{"F16", 2, 0xFBFF}, Type{"BF16", 2, 0x7F7F}, Type{"F32", 4, 0xFF7FFFFF},
                           Type{"F64", 8, 0x7FEFFFFFFFFFFFFF}}) {
    std::string finite;
    for (int count = 0; count < 19; ++count) {
      finite.append(reinterpret_cast<const char*>(&type.largest), type.width);
    }
    CHECK_FALSE(check_part(file_of(type.name, finite), {}).not_finite);
    for (size_t at = 0; at < finite.size(); at += type.width) {
      std::string data = finite;
      const uint64_t bits = type.largest + 1 + at % 3;
      std::memcpy(data.data() + at, &bits, type.width);
      CHECK(check_part(file_of(type.name, data), {}).not_finite == "x");
      CHECK_FALSE(check_part(file_of(type.name, data), {.exempt = {"x"}}).not_finite);
      CHECK_FALSE(check_part(file_of("I16", data), {}).not_finite);
    }
  }
  CHECK_THROWS_AS(check_part("short", {}), Error);
}

TEST_CASE("a tensor with another sum than at the commit has changed") {
  const std::string file = file_of("F32", std::string(24, '\xff'));
  CHECK(check_part(file, {.sums = {{"x", -3}}}).changed.empty());
  const BadTensors bad_tensors = check_part(file, {.sums = {{"x", -2}}});
  CHECK(bad_tensors.changed.contains("x"));
  CHECK_FALSE(bad_tensors.not_finite);
}

}  // namespace dtrain::state
