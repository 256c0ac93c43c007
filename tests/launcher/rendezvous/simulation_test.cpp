#include "simulation.hpp"

#include <catch2/catch_test_macros.hpp>

namespace dtrain::rendezvous {

TEST_CASE("a node does not run an attempt twice for a coordinator that was paused") {
  Tally tally;
  CHECK(simulate(/*seed=*/8489, tally).empty());
}

TEST_CASE("every random schedule keeps the protocol's rules and ends") {
  Tally tally;
  for (unsigned seed = 0; seed < 5000; ++seed) {
    INFO("build/tests/simulate 1 " << seed << " traces it");
    const std::string broken = simulate(seed, tally);
    CAPTURE(broken);
    REQUIRE(broken.empty());
  }
  for (const char* hard_case :
       {"restarts", "free restarts", "changes of coordinator", "suspensions", "kills", "link tests",
        "overlaps", "first causes", "late verdicts", "exits with 0", "exits with 9", "exits with 137"}) {
    CAPTURE(hard_case);
    CHECK(tally[hard_case] > 50);
  }
}

}  // namespace dtrain::rendezvous
