// What a release has stored must open in every later one, so the texts of each format stay here.

#include "dtrain/launcher/rendezvous/job_state.hpp"

#include <catch2/catch_test_macros.hpp>

namespace dtrain::rendezvous {

TEST_CASE("a ledger of format 1 opens") {
  const JobState state{.launch = "e1",
                       .command = {{{"--lr", "0a1b2c3d"}}},
                       .term = 7,
                       .address = "gpu-01:4000",
                       .attempts = 3,
                       .restarts = 2,
                       .nodes = 4,
                       .host_trains = true,
                       .sequel = Sequel::kFreeRestart,
                       .strikes = {{Strike::Kind::kSilence, "gpu-02 -1", "n2", 9.5}},
                       .seconds = 60};
  CHECK(read_state(R"({"format":1,"launch":"e1","command":{"words":[{"label":"--lr","digest":"0a1b2c3d"}]},
    "term":7,"address":"gpu-01:4000","attempts":3,"restarts":2,"nodes":4,"host_trains":true,"sequel":1,
    "strikes":[{"kind":1,"host":"gpu-02 -1","node":"n2","seconds":9.5}],"seconds":60})") == state);
  CHECK(read_state(write_state(state)) == state);
  CHECK(read_state(R"({"format":2,"launch":"e1"})") == JobState());
}

TEST_CASE("endings of format 1 open") {
  const std::vector<Ending> endings{{"e1", "run7", 7, 3, {report::Outcome::kStopped, 143, "why"}}};
  CHECK(read_endings(R"({"format":1,"endings":[{"launch":"e1","job_id":"run7","term":7,"attempts":3,
    "verdict":{"outcome":"stopped","exit_code":143,"reason":"why"},"recorded":true}]})") == endings);
  CHECK(read_endings(add_ending("", endings[0])) == endings);
}

}  // namespace dtrain::rendezvous
