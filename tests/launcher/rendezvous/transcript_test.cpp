// Each test is a script of events, with the coordinator's decisions as they must read.

#include <map>
#include <set>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <fmt/ranges.h>

#include "dtrain/common/overloaded.hpp"
#include "dtrain/launcher/rendezvous/coordinator.hpp"
#include "wired_node.hpp"

namespace dtrain::rendezvous {
namespace {

using Catch::Matchers::ContainsSubstring;

constexpr report::Exit kKilled{.signal = SIGKILL};
constexpr Leave kPreempted{.signal = SIGTERM, .preempted = true};

/// A coordinator and its nodes on a network without delay. Each event returns what followed from it.
class Job {
 public:
  explicit Job(Rules rules, const NodeId& host = "")
      : rules_(std::move(rules)),
        coordinator_(
            {.id = "launch", .host_node = host, .names_successor = !host.empty(), .predecessor_gone = true},
            100) {}

  std::string join(const NodeId& name, std::optional<int> rank = {}, int workers = 1) {
    return join({.node = name, .rules = rules_, .host = name, .node_rank = rank, .workers = workers});
  }
  std::string join(const Join& join, const std::string& unhealthy = "") {
    nodes_.try_emplace(join.node, join).first->second.unhealthy = unhealthy;
    return wait(0.01);
  }
  std::string fail(const NodeId& name, report::Exit exit = kKilled, const std::string& last_words = "") {
    nodes_.at(name).workers.fail(exit, last_words);
    return report(name);
  }
  std::string succeed(const NodeId& name) {
    nodes_.at(name).workers.succeed();
    return report(name);
  }
  std::string finish_stopping(const NodeId& name) {
    nodes_.at(name).workers.end();
    return report(name);
  }
  std::string report(const NodeId& name) {
    nodes_.at(name).report();
    return wait(0.01);
  }
  std::string leave(const NodeId& name, Leave leave) {
    nodes_.at(name).node.leave(leave);
    nodes_.at(name).settle();
    return wait(0.01);
  }
  std::string say(const NodeId& name, Up message) {
    nodes_.at(name).said.push_back(std::move(message));
    return wait(0.01);
  }
  std::string die(const NodeId& name) {
    nodes_.erase(name);
    coordinator_.disconnected(name, now_);
    return wait(0.01);
  }
  std::string cut_off(const NodeId& name) {
    cut_off_.insert(name);
    coordinator_.fell_silent(name, now_);
    return wait(0.01);
  }
  std::string reconnect(const NodeId& name) {
    cut_off_.erase(name);
    nodes_.at(name).said = {nodes_.at(name).node.join()};
    return wait(0.01);
  }

  std::string wait(double seconds) {
    std::vector<std::string> lines;
    const double end = now_ + seconds;
    for (exchange(lines); coordinator_.deadline() <= end; exchange(lines)) now_ = coordinator_.deadline();
    now_ = end;
    return fmt::to_string(fmt::join(lines, "; "));
  }

  WiredNode& operator[](const NodeId& name) { return nodes_.at(name); }
  const Rules& rules() const { return rules_; }

 private:
  void exchange(std::vector<std::string>& lines) {
    for (bool busy = true; std::exchange(busy, false);) {
      for (auto& [name, node] : nodes_) {
        if (cut_off_.contains(name)) continue;
        for (Up& message : std::exchange(node.said, {})) coordinator_.receive(name, std::move(message), now_);
      }
      for (const Delivery& delivery : coordinator_.advance(now_)) {
        busy = true;
        if (std::string line = describe(delivery); !line.empty()) lines.push_back(std::move(line));
        for (const NodeId& name : delivery.to) {
          if (nodes_.contains(name) && !cut_off_.contains(name)) nodes_.at(name).hear(delivery.message);
        }
      }
    }
  }

  std::string describe(const Delivery& delivery) {
    const auto to = fmt::to_string(fmt::join(delivery.to, ""));
    return std::visit(Overloaded{
                          [&](const Start& m) {
                            return fmt::format("{} starts #{} at rank {}/{}", to, m.attempt,
                                               m.assignment.first_rank, m.world_size);
                          },
                          [&](const Stop&) { return fmt::format("{} stop", to); },
                          [&](const Survey&) { return fmt::format("{} sample", to); },
                          [&](const Ended& m) {
                            const auto& cause = m.attempt.diagnosis.root_cause;
                            if (!concluded_.insert(m.attempt.attempt).second) return std::string();
                            return fmt::format(
                                "#{} ends{}, {} spent", m.attempt.attempt,
                                cause ? fmt::format(" by {} {}", name_of(cause->kind), cause->ranks) : "",
                                restarts_);
                          },
                          [&](const Update& m) {
                            restarts_ = m.job.restarts;
                            return std::string();
                          },
                          [&](const Ending& m) { return fmt::format("{} exit {}", to, m.verdict.exit_code); },
                          [&](const Verdict& m) { return fmt::format("{} exit {}", to, m.exit_code); },
                          [&](const Notice& m) { return fmt::format("'{}'", m.text); },
                          [&](const LongWait& m) {
                            return fmt::format("'{} {}'", m.stalled ? "stalled" : "waited", m.seconds);
                          },
                          [&](const Refused& m) { return fmt::format("{} refused: {}", to, m.reason); },
                          [&](const Handover&) { return fmt::format("handover to {}", to); },
                          [](const auto&) { return std::string(); },
                      },
                      delivery.message);
  }

  Rules rules_;
  Coordinator coordinator_;
  std::map<NodeId, WiredNode> nodes_;
  std::set<NodeId> cut_off_;
  std::set<int> concluded_;
  int restarts_ = 0;
  double now_ = 100;
};

Rules fixed(int nodes, int restarts) {
  return {.min_nodes = nodes, .max_nodes = nodes, .fixed_ranks = true, .max_restarts = restarts};
}
Rules elastic(int fewest, int most, int restarts) {
  return {.min_nodes = fewest, .max_nodes = most, .max_restarts = restarts};
}

/// What followed from several events. Unlike the operands of +, a list's are evaluated in order.
std::string in_turn(std::initializer_list<std::string> results) {
  return fmt::to_string(fmt::join(results, ""));
}

/// Joins nodes a, b, … in that order.
void fill(Job& job, int nodes) {
  for (int rank = 0; rank < nodes; ++rank) {
    job.join(std::string(1, static_cast<char>('a' + rank)),
             job.rules().fixed_ranks ? std::optional(rank) : std::nullopt);
  }
}

}  // namespace

TEST_CASE("nodes of different sizes start in the order that they asked for, and end together") {
  Job job(fixed(3, 0));
  CHECK(job.join("a", 2, 1).empty());
  CHECK(job.wait(2) == "'waiting up to 9m59s for nodes: 1 of 3 nodes joined (a); missing node ranks 0-1'");
  job.join("b", 0, 4);
  CHECK(job.join("c", 1, 2) == "b starts #0 at rank 0/7; c starts #0 at rank 4/7; a starts #0 at rank 6/7");
  CHECK((in_turn({job.succeed("b"), job.succeed("a"), job.wait(1e6)})).empty());
  CHECK(job.succeed("c") == "#0 ends, 0 spent; abc exit 0");
}

TEST_CASE("a node that does not belong is refused by name, and the job is not disturbed") {
  Job job(fixed(2, 0));
  job.join("a", 0);
  CHECK_THAT(job.join("x", 0), ContainsSubstring("x refused: duplicate node rank: a has already joined"));
  CHECK_THAT(job.join({.node = "y", .rules = fixed(3, 0), .node_rank = 1}),
             ContainsSubstring("--nnodes 2, but this node was given --nnodes 3"));
  Rules other = fixed(2, 0);
  other.job_id = "other";
  CHECK_THAT(job.join({.node = "z", .rules = other, .node_rank = 1}), ContainsSubstring("another job"));
  CHECK(job.join("b", 1) == "a starts #0 at rank 0/2; b starts #0 at rank 1/2");
}

TEST_CASE("a job that never fills gives up at the join timeout") {
  Job job(fixed(2, 0));
  job.join("a", 0);
  job.wait(599);
  CHECK(job.wait(2) == "a exit 1");
  CHECK_THAT(job["a"].node.verdict()->reason, ContainsSubstring("missing node rank 1"));
}

TEST_CASE("the restart budget is the job's, whichever nodes fail") {
  Job job(fixed(2, 1));
  fill(job, 2);
  CHECK(job.fail("b") ==
        "ab stop; #0 ends by signal [1], 1 spent; a starts #1 at rank 0/2; b starts #1 at rank 1/2");
  CHECK(job.fail("a") == "ab stop; #1 ends by signal [0], 1 spent; ab exit 137");
}

TEST_CASE("while only a victim has spoken, the others are sampled and the culprit gets time") {
  Job job(fixed(2, 0));
  fill(job, 2);
  CHECK(job.fail("a", {.code = 1}, "RuntimeError: Connection closed by peer [10.0.0.2]:4242\n") ==
        "ab sample");
  CHECK(job.wait(1).empty());
  CHECK(job.fail("b", {.code = 9}) == "ab stop; #0 ends by exit-code [1], 0 spent; ab exit 9");
}

TEST_CASE("a rank that raises and then exits with 0 has not failed") {
  Job job(fixed(2, 0));
  fill(job, 2);
  job["a"].workers.seen.ranks[0].exception = {.message = "StopIteration"};
  CHECK(in_turn({job.report("a"), job.succeed("a"), job.wait(5)}).empty());
  CHECK(job.succeed("b") == "#0 ends, 0 spent; ab exit 0");
}

TEST_CASE("attempts that get nowhere back off, but the first restart never waits") {
  Job job(fixed(1, 9));
  fill(job, 1);
  CHECK_THAT(job.fail("a", {.code = 1}), ContainsSubstring("starts #1"));
  CHECK(job.fail("a", {.code = 1}) == "a stop; #1 ends by exit-code [0], 2 spent");
  CHECK(job.wait(0.25) == "a starts #2 at rank 0/1");
  job.fail("a", {.code = 1});
  CHECK(job.wait(0.4).empty());
  CHECK(job.wait(0.1) == "a starts #3 at rank 0/1");
  job["a"].workers.seen.ranks[0].progress = {.step = 1};
  CHECK_THAT(job.fail("a", {.code = 1}), ContainsSubstring("starts #4"));
}

TEST_CASE("a failure that no restart can mend is not retried") {
  Job job(fixed(1, 9));
  fill(job, 1);
  job["a"].workers.seen.ranks[0].exception = {.message = "job.yaml:3: unknown key", .permanent = true};
  CHECK(job.fail("a", {.code = 2}) == "a stop; #0 ends by exception [0], 0 spent; a exit 2");
}

TEST_CASE("an elastic job starts after the last call, grows for free and keeps its order") {
  Job job(elastic(2, 3, 0));
  job.join("b");
  job.join("a");
  CHECK_THAT(job.wait(29), !ContainsSubstring("starts"));
  CHECK(job.wait(1) == "b starts #0 at rank 0/2; a starts #0 at rank 1/2");
  job.join("c");
  CHECK(
      job.wait(1) ==
      "ba stop; #0 ends, 0 spent; b starts #1 at rank 0/3; a starts #1 at rank 1/3; c starts #1 at rank 2/3");
  CHECK(in_turn({job.join("d"), job.wait(1e6)}) == "'the job has all its nodes; this one waits as a spare'");
}

TEST_CASE("a node rank is honoured under the dynamic backend too") {
  Job job(elastic(3, 3, 0));
  job.join("a");
  job.join("b");
  CHECK(job.join("c", 1) == "a starts #0 at rank 0/3; c starts #0 at rank 1/3; b starts #0 at rank 2/3");
}

TEST_CASE("a dead node is replaced by a spare at once") {
  Job job(elastic(2, 2, 1));
  fill(job, 3);
  CHECK(job.die("a") ==
        "b stop; #0 ends by node-lost [0], 1 spent; b starts #1 at rank 0/2; c starts #1 at rank 1/2");
}

TEST_CASE("a job below its minimum waits for a replacement only if it has restarts") {
  Job job(fixed(2, 1));
  fill(job, 2);
  CHECK_THAT(in_turn({job.die("b"), job.wait(500)}), ContainsSubstring("#0 ends by node-lost [1], 1 spent") &&
                                                         ContainsSubstring("missing node rank 1"));
  CHECK(job.join("c", 1) == "a starts #1 at rank 0/2; c starts #1 at rank 1/2");
  CHECK(in_turn({job.die("c"), job.wait(1)}) == "a stop; #1 ends by node-lost [1], 1 spent; a exit 137");
}

TEST_CASE("silence alone never ends a job") {
  Job job(fixed(2, 3));
  fill(job, 2);
  CHECK(in_turn({job.cut_off("b"), job.wait(599)}) ==
        "'b is not answering. The workers keep running; it has 10m00s to return.'");
  SECTION("the node returns, with what happened meanwhile") {
    job["b"].workers.succeed();
    job["b"].report();
    CHECK(job.reconnect("b") == "b starts #0 at rank 1/2");
    CHECK(job.succeed("a") == "#0 ends, 0 spent; ab exit 0");
  }
  SECTION("a worker fails") { CHECK_THAT(job.fail("a"), ContainsSubstring("ab stop; #0 ends")); }
  SECTION("the join timeout passes") {
    CHECK_THAT(job.wait(2), ContainsSubstring("a stop; #0 ends by node-lost [1]"));
  }
}

TEST_CASE("a silent node is evicted if the job can spare it, and may come back") {
  Job job(elastic(1, 2, 1));
  fill(job, 2);
  CHECK(job.cut_off("a") == "b stop; #0 ends by node-lost [0], 1 spent; b starts #1 at rank 0/1");
  CHECK(job["a"].workers.alive());
  job.reconnect("a");
  CHECK_FALSE(job["a"].workers.alive());
  CHECK(job.wait(1) == "b stop; #1 ends, 1 spent; b starts #2 at rank 0/2; a starts #2 at rank 1/2");
  CHECK_THAT(job.cut_off("a"), ContainsSubstring("The workers keep running"));
}

TEST_CASE("losing a node whose workers have all succeeded costs nothing") {
  Job job(elastic(1, 2, 5));
  fill(job, 2);
  CHECK((in_turn({job.succeed("a"), job.die("a"), job.wait(100)})).empty());
  CHECK(job.succeed("b") == "#0 ends, 0 spent; b exit 0");
}

TEST_CASE("a node that is told to stop leaves an elastic job, and ends a fixed one") {
  SECTION("elastic") {
    Job job(elastic(1, 2, 0));
    fill(job, 2);
    CHECK(job.leave("a", kPreempted) ==
          "ab stop; #0 ends by preempted [0], 0 spent; a exit 143; b starts #1 at rank 0/1");
  }
  SECTION("fixed") {
    Job job(fixed(2, 5));
    fill(job, 2);
    CHECK(job.leave("b", {.signal = SIGINT}) == "ab stop; #0 ends, 0 spent; ab exit 130");
  }
  SECTION("with the whole job") {
    Job job(elastic(1, 2, 5));
    fill(job, 3);
    CHECK(job.leave("c", {.signal = SIGTERM, .whole_job = true}) ==
          "ab stop; #0 ends, 0 spent; abc exit 143");
  }
  SECTION("as the coordinator's own") {
    Job job(elastic(1, 2, 0), "a");
    fill(job, 2);
    CHECK_THAT(job.leave("a", kPreempted), ContainsSubstring("a exit 143; handover to b"));
  }
}

TEST_CASE("a node that keeps causing failures is set aside until the job needs it") {
  Job job(elastic(1, 2, 9));
  fill(job, 2);
  CHECK_THAT(job.fail("b"), ContainsSubstring("b starts #1"));
  CHECK(in_turn({job.fail("b"), job.wait(100)}) ==
        "ab stop; #1 ends by signal [1], 2 spent; a starts #2 at rank 0/1; 'b is set aside: it caused 2 "
        "failures'");
  CHECK(job.die("a") == " stop; #2 ends by node-lost [0], 3 spent; b starts #3 at rank 0/1");
}

TEST_CASE("a failed health check sets a node aside, or ends a job that cannot do without it") {
  Job spare(elastic(1, 2, 0));
  spare.join("a");
  CHECK(spare.join({.node = "b", .rules = spare.rules(), .host = "b"}, "exited with 1") ==
        "'b is set aside: its health check exited with 1'; a starts #0 at rank 0/1");
  Job needed(fixed(1, 0));
  CHECK(needed.join({.node = "a", .rules = needed.rules(), .host = "a", .node_rank = 0}, "exited with 1") ==
        "a exit 1");
}

TEST_CASE("a long wait is reported once, and ends the attempt only at the hang timeout") {
  Rules rules = fixed(2, 0);
  rules.hang_timeout = 300;
  Job job(rules);
  fill(job, 2);
  CHECK(job.say("a", Stalled{0, 55}).empty());
  CHECK_THAT(job.say("a", Stalled{0, 60}), ContainsSubstring("ab sample; '") && !ContainsSubstring("stop;"));
  CHECK(job.say("b", Stalled{0, 299}).empty());
  CHECK_THAT(job.say("a", Stalled{0, 300}),
             ContainsSubstring("ab sample; ab stop") && ContainsSubstring("ab exit 1"));
}

TEST_CASE("a stall needs every node to be quiet, for far longer than any has paused before") {
  Rules rules = fixed(2, 0);
  rules.stall_timeout = 1000;
  Job job(rules);
  fill(job, 2);
  CHECK(job.say("a", Quiet{0, 2000, 1}).empty());
  CHECK(job.say("b", Quiet{0, 400, 100}).empty());
  CHECK(job.say("b", Quiet{0, 500, 100}) == "ab sample; 'stalled 500'");
  CHECK(job.say("b", Quiet{0, 999, 100}).empty());
  CHECK_THAT(job.say("b", Quiet{0, 1000, 100}),
             ContainsSubstring("ab stop") && ContainsSubstring("ends by hang"));
}

TEST_CASE("a new coordinator carries on with the attempt number and the order, and counts the lost attempt") {
  Job job(elastic(1, 3, 2));
  const JobState state{.launch = "earlier",
                       .attempts = 4,
                       .restarts = 1,
                       .nodes = 3,
                       .host_trains = true,
                       .sequel = Sequel::kRestart};
  const auto survivor = [&](const char* name, int rank) {
    return Join{.node = name,
                .rules = job.rules(),
                .host = name,
                .job = state,
                .last_attempt = 3,
                .last_node_rank = rank};
  };
  CHECK(job.join(survivor("b", 2)).empty());
  CHECK(job.join(survivor("c", 1)) == "c starts #4 at rank 0/2; b starts #4 at rank 1/2");
  CHECK(job["b"].workers.start.launch == "earlier");
  CHECK(job["b"].workers.start.restarts == 2);
  CHECK_THAT(job.fail("b"), ContainsSubstring("bc exit 137"));
}

TEST_CASE("the first cause stands, whatever befalls a node during the stop") {
  Job job(elastic(1, 3, 1));
  fill(job, 3);
  job["c"].slow_to_stop = true;
  CHECK(in_turn({job.fail("b", {.code = 3}), job.wait(1)}) == "abc stop");
  const std::string paid = "#0 ends by exit-code [1], 1 spent";
  SECTION("it dies") { CHECK_THAT(job.die("c"), ContainsSubstring(paid)); }
  SECTION("it falls silent") { CHECK_THAT(job.cut_off("c"), ContainsSubstring(paid)); }
  SECTION("it is told to stop") {
    CHECK_THAT(in_turn({job.leave("c", kPreempted), job.finish_stopping("c")}), ContainsSubstring(paid));
  }
}

TEST_CASE("a node that is killed while it leaves costs no restart") {
  Job job(elastic(1, 2, 0));
  fill(job, 2);
  job["b"].slow_to_stop = true;
  CHECK(job.leave("b", kPreempted) == "ab stop");
  CHECK(job.die("b") == "#0 ends by preempted [1], 0 spent; a starts #1 at rank 0/1");
}

TEST_CASE("the successor and the sequel are known before the coordinator's own workers have stopped") {
  Job job(elastic(1, 2, 0), "a");
  job.join("a");
  job.join({.node = "b", .rules = job.rules(), .host = "b", .address = "b:29400"});
  job["a"].slow_to_stop = true;
  CHECK(job.leave("a", kPreempted) == "ab stop");
  CHECK(job["b"].node.update().successor == "b:29400");
  CHECK(job["b"].node.job().can_go_on(job.rules()));
}

TEST_CASE("a host whose launchers keep dying is set aside, and others beside it are not") {
  Job job(elastic(1, 3, 9));
  job.join("a");
  const auto on_flaky_host = [&](const char* name) {
    return in_turn({job.join({.node = name, .rules = job.rules(), .host = "flaky"}), job.wait(40)});
  };
  on_flaky_host("b");
  CHECK_THAT(on_flaky_host("c"), ContainsSubstring("c starts"));
  job.die("c");
  CHECK_THAT(on_flaky_host("d"), ContainsSubstring("d starts"));
  CHECK_THAT(job.die("d"), ContainsSubstring("2 spent") && ContainsSubstring("b starts"));
  CHECK(on_flaky_host("e") == "'flaky is set aside: it caused 2 failures'");
  job.die("e");
  job.wait(3600);
  CHECK_THAT(on_flaky_host("f"), ContainsSubstring("f starts"));
}

TEST_CASE("a newcomer that would end the job is turned away instead") {
  Job job(elastic(1, 2, 0));
  in_turn({job.join("a"), job.wait(31)});
  CHECK(job.join({.node = "x", .rules = job.rules(), .host = "x", .obstacle = "cannot open it"}) ==
        "x exit 127");
  CHECK_THAT(in_turn({job.join("b"), job.wait(1)}), ContainsSubstring("b starts #1"));
  CHECK_THAT(in_turn({job.fail("b", {.code = 1}), job.wait(1)}),
             ContainsSubstring("0 spent; b exit 1; a starts #2 at rank 0/1"));
}

TEST_CASE("after an unexplained failure the links are tested") {
  Job job(elastic(1, 8, 3));
  fill(job, 8);
  const auto time_out = [&] {
    return in_turn({job.fail("a", {.code = 1}, "Application timeout caused pair closure\n"), job.wait(10)});
  };
  const auto cut = [&](std::string_view these, std::string_view from) {
    for (const char one : these) {
      for (const char other : from) job[{one}].unreachable.insert({other});
    }
  };
  SECTION("all work") { CHECK_THAT(time_out(), !ContainsSubstring("node-lost") && ContainsSubstring("/8")); }
  SECTION("none works") {
    cut("abcdefgh", "abcdefgh");
    CHECK_THAT(time_out(), !ContainsSubstring("node-lost"));
  }
  SECTION("one node cannot be called") {
    cut("abdefgh", "c");
    CHECK_THAT(time_out(), ContainsSubstring("node-lost [2], 1 spent") && ContainsSubstring("at rank 6/7") &&
                               ContainsSubstring("'c is set aside: it cannot reach the other nodes'"));
  }
  SECTION("the ranks seem to disagree") {
    cut("abdefgh", "c");
    CHECK_THAT(in_turn({job.fail("a", {.code = 1}, "Detected mismatch between collectives on ranks\n"),
                        job.wait(10)}),
               ContainsSubstring("node-lost [2]"));
  }
  SECTION("two are cut off together") {
    cut("abcdef", "gh");
    cut("gh", "abcdef");
    CHECK_THAT(time_out(), ContainsSubstring("node-lost [6, 7]"));
  }
}

}  // namespace dtrain::rendezvous
