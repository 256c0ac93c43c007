// Orders of events at one node that a coordinator's transcript cannot show.

#include "dtrain/launcher/rendezvous/node.hpp"

#include <catch2/catch_test_macros.hpp>

namespace dtrain::rendezvous {

TEST_CASE("workers that are seen to start after their attempt has ended leave its record alone") {
  Outbox out;
  Node node(out, {.evidence = [](bool) { return report::NodeEvidence{}; }});
  node.set_lease(kNever);
  node.set_connected(true);
  node.receive(Start{});
  node.advance();
  node.receive(Ended{{.end_seconds = 2}});
  node.on_workers({.all_started = true});

  std::vector<std::optional<double>> ends;
  for (const Action& action : out.actions) {
    if (const auto* record = std::get_if<RecordAttempt>(&std::get<NodeAction>(action))) {
      ends.push_back(record->attempt.end_seconds);
    }
  }
  CHECK(ends == std::vector<std::optional<double>>{2.0});
}

}  // namespace dtrain::rendezvous
