#include <algorithm>
#include <cmath>
#include <random>

#include <catch2/catch_test_macros.hpp>

#include "dtrain/common/error.hpp"
#include "scheduler.hpp"
#include "slots.hpp"

namespace dtrain::sweep {
namespace {

using State = Trial::State;

/// Runs the next trial alone, with this value at each report. Returns how many it made.
int run_next(TrialScheduler& scheduler, Value value, int reports, bool tells_length = true) {
  const size_t index = scheduler.start_next().value();
  for (int step = 1; step <= reports; ++step) {
    if (scheduler.add(index, {step, tells_length ? reports : 0, {{"loss", value}}})) {
      scheduler.end(index, State::kStopped, 0, "");
      return step;
    }
  }
  scheduler.end(index, State::kFinished, 0, "");
  return reports;
}

TrialScheduler scheduler_for(size_t trials, Goal goal = {{"loss"}}) {
  return {std::move(goal), std::vector<Trial>(trials)};
}

TEST_CASE("a trial goes on only in the best quarter of its rung") {
  TrialScheduler scheduler = scheduler_for(6);
  CHECK(run_next(scheduler, 1, 10) == 10);
  for (const double loss : {5, 4, 3}) CHECK(run_next(scheduler, loss, 10) == 1);
  CHECK(run_next(scheduler, 2, 10) == 4);  // The second of five, and then the second of two.
  CHECK(run_next(scheduler, std::nullopt, 10) == 1);
  CHECK(scheduler.ranking() == std::vector<size_t>{0, 4, 3, 2, 1, 5});
}

TEST_CASE("no trial is judged in its first sixteenth, at its end, or before its length is known") {
  TrialScheduler scheduler = scheduler_for(3);
  run_next(scheduler, 1, 1000, /*tells_length=*/false);
  CHECK(run_next(scheduler, 2, 1000, /*tells_length=*/false) == 64);
  CHECK(run_next(scheduler, 2, 1) == 1);
  CHECK(scheduler.trials()[2].state == State::kFinished);
  CHECK(scheduler.trials()[0].curves.at("loss").points.size() <= 256);

  TrialScheduler unknown = scheduler_for(2);
  CHECK_FALSE(unknown.add(unknown.start_next().value(), {1, 0, {{"loss", 1}}}));
  CHECK(run_next(unknown, 2, 10, /*tells_length=*/false) == 10);
}

TEST_CASE("the grace is the first rung") {
  TrialScheduler scheduler = scheduler_for(2, {.metrics = {"loss"}, .maximise = true, .grace = 3});
  run_next(scheduler, 2, 1000);
  CHECK(run_next(scheduler, 1, 1000) == 3);
}

TEST_CASE("where curves do not cross, any interleaving finds the best, also across a rerun") {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::vector<double> losses(20);
    for (double& loss : losses) loss = static_cast<double>(random());
    TrialScheduler scheduler = scheduler_for(losses.size());
    std::vector<std::pair<size_t, int>> running;
    for (int turn = 0;; ++turn) {
      if (std::cmp_equal(turn, seed)) {
        std::vector<Trial> kept = scheduler.trials();
        for (const auto& [index, step] : std::exchange(running, {})) kept[index] = {};
        scheduler = {scheduler.goal(), kept};
      }
      if (const auto next = running.size() < 3 ? scheduler.start_next() : std::nullopt) {
        running.emplace_back(*next, 0);
      }
      if (running.empty()) break;
      const auto chosen = running.begin() + static_cast<ptrdiff_t>(random() % running.size());
      auto& [index, step] = *chosen;
      ++step;
      const bool stops = scheduler.add(index, {step, 20, {{"loss", losses[index] / step}}});
      if (!stops && step < 20) continue;
      scheduler.end(index, stops ? State::kStopped : State::kFinished, 0, "");
      running.erase(chosen);
    }
    REQUIRE(losses[scheduler.best().value()] == std::ranges::min(losses));
    REQUIRE(scheduler.trials()[scheduler.best().value()].steps == 20);
  }
}

TEST_CASE("a grid is gone through once, and draws are distinct, in range and repeatable") {
  const Space grid({"job.yaml", "a=grid(1, [2,3])", "--b", "GRID(x,y)", "f(x)"});
  CHECK(grid.names() == std::vector<std::string>{"a", "b"});
  CHECK(grid.draw(100, 0) == std::vector<Point>{{"1", "x"}, {"1", "y"}, {"[2,3]", "x"}, {"[2,3]", "y"}});
  CHECK(grid.words_at({"1", "y"}) == std::vector<std::string>{"job.yaml", "a=1", "--b", "y", "f(x)"});
  CHECK(Space({"a.py", "choice(1,2,3)"}).draw(50, 0).size() == 3);
  CHECK(std::set(std::from_range, Space({"a.py", "randint(-1,1)"}).draw(50, 0)) ==
        std::set<Point>{{"-1"}, {"0"}, {"1"}});

  const Space drawn({"a.py", "--lr=loguniform(1e-6,1)", "--beta", "uniform(0.9999,0.99991)"});
  const std::vector<Point> points = drawn.draw(1000, 7);
  CHECK(std::ranges::starts_with(points, drawn.draw(std::nullopt, 7)));
  CHECK(drawn.draw(1, 8).front() != points.front());
  CHECK(
      std::abs(std::ranges::count_if(points, [](const Point& point) { return std::stod(point[0]) < 1e-3; }) -
               500) < 60);
  CHECK(std::abs(
            std::ranges::count_if(points, [](const Point& point) { return std::stod(point[1]) < 0.999905; }) -
            500) < 60);

  for (const char* wrong :
       {"uniform(2,1)", "loguniform(0,1)", "uniform(1)", "grid(1,,2)", "grid(1", "unifrom(1,2)", "1"}) {
    CHECK_THROWS_AS(Space({"a.py", wrong}), UsageError);
  }
}

TEST_CASE("slots have their own devices for as long as there are enough") {
  const std::vector<NodeResources> nodes{
      {"a", {"0", "1", "2", "3"}, {0, 1, 2, 3}, 4}, {"b", {"5", "7"}, {0, 1}, 2}, {"c", {}, {0}, 1}};
  const auto gpus = [](const std::vector<TrialSlot>& slots) {
    std::string text;
    for (const TrialSlot& slot : slots) {
      text += slot.node + std::ranges::fold_left(slot.gpus, std::string(), std::plus());
    }
    return text;
  };
  CHECK(gpus(divide(nodes, 2, std::nullopt, 100)) == "a01a23b57");
  CHECK(gpus(divide(nodes, 1, 3, 100)) == "a0a1b5");
  CHECK(gpus(divide(nodes, 4, 2, 100)) == "a0123a0123");
  CHECK_THROWS_AS(divide(nodes, 5, std::nullopt, 100), UsageError);

  const std::vector<TrialSlot> slots =
      divide(std::vector<NodeResources>{{"", {}, {0, 2, 4, 6}, 4}}, 1, std::nullopt, 2);
  REQUIRE(slots.size() == 2);
  CHECK((slots[1].cpus == std::vector{4, 6} && slots[1].threads == 2));
}

}  // namespace
}  // namespace dtrain::sweep
