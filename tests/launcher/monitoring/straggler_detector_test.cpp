// Simulated jobs, from the workers' sampled steps through their launchers' meters to the coordinator's
// verdict.

#include "launcher/rendezvous/straggler_detector.hpp"

#include <functional>
#include <random>

#include <catch2/catch_test_macros.hpp>
#include <fmt/format.h>

#include "dtrain/launcher/report/rendering/text.hpp"
#include "launcher/agent/worker_meter.hpp"

namespace dtrain::rendezvous {
namespace {

constexpr double kWorkSeconds = 0.16;
constexpr double kTransferSeconds = 0.04;

class SampledJob {
 public:
  /// The seconds that a rank has over the others at a step.
  std::function<double(int rank, int step)> extra = [](int, int) { return 0.0; };
  /// Changes what a launcher says of a rank.
  std::function<void(report::RankTiming&)> amend = [](report::RankTiming&) {};
  bool is_one_machine = false;
  std::vector<report::Straggler> named;
  int announcements = 0;

  SampledJob(int nodes, int workers, unsigned seed)
      : workers_(workers),
        random_(seed),
        meters_(static_cast<size_t>(nodes) * workers),
        figures_(meters_.size()) {
    std::vector<StragglerDetector::Member> members;
    members.reserve(nodes);
    for (int node = 0; node < nodes; ++node) {
      members.push_back(
          {std::to_string(node), {fmt::format("gpu-{:02}", node), node, node * workers, workers}});
    }
    watch_.emplace(out_, 0, std::move(members));
  }

  void run(double seconds) {
    for (const double end = out_.now + seconds; out_.now < end;) {
      step();
      if (out_.now >= next_report_) report();
      if (request_ && out_.now >= profile_end_) answer_request();
      watch_->advance();
      for (const Delivery& delivery : std::exchange(out_.deliveries, {})) hear(delivery);
    }
  }

 private:
  int ranks() const { return static_cast<int>(meters_.size()); }

  void step() {
    double most = 0;
    for (int rank = 0; rank < ranks(); ++rank) most = std::max(most, extra(rank, steps_));
    step_seconds_ = kWorkSeconds + most + kTransferSeconds;
    const int samples = static_cast<int>(step_seconds_ * (request_ ? 200 : 25));
    for (int rank = 0; rank < ranks(); ++rank) {
      // Samples that are evenly spaced miss by at most one at each end of the wait.
      const double waited = (kTransferSeconds + most - extra(rank, steps_)) / step_seconds_ * samples;
      const double seen = std::floor(waited + std::uniform_real_distribution<>()(random_));
      figures_[rank].sampled_steps.push_back({step_seconds_, 1.0 * samples, seen / samples});
    }
    ++steps_;
    out_.now += step_seconds_;
  }

  void report() {
    next_report_ = out_.now + 1;
    for (int node = 0; node < ranks() / workers_; ++node) {
      Timings timings{.machine = is_one_machine ? "one" : std::to_string(node)};
      for (int rank = node * workers_; rank < (node + 1) * workers_; ++rank) {
        // Each host's clock has its own origin and rate.
        const double clock = out_.now * (1 + node / 1000.0) + 1000.0 * node;
        figures_[rank].steps = steps_;
        timings.ranks.push_back(meters_[rank].add(std::exchange(figures_[rank], {}), {}, clock));
        timings.ranks.back().rank = rank;
        amend(timings.ranks.back());
      }
      watch_->receive(node, timings);
    }
  }

  void answer_request() {
    const auto samples = [&](double seconds) { return static_cast<int64_t>(1000 * seconds / step_seconds_); };
    for (int rank = 0; rank < ranks(); ++rank) {
      channel::Profile profile{.id = request_->id,
                               .samples = 1000,
                               .frames = {{"/job/train.py", 9, "main"},
                                          {"/job/data.py", 41, "decode"},
                                          {"/env/site-packages/PIL/Image.py", 7, "load"},
                                          {"/job/model.py", 20, "forward"}},
                               .stacks = {{{0, 3}, false, samples(kWorkSeconds)}}};
      if (extra(rank, steps_) > 0) profile.stacks.push_back({{0, 1, 2}, false, samples(extra(rank, steps_))});
      watch_->receive(rank / workers_, Profiled{0, rank, profile});
    }
    request_.reset();
  }

  void hear(const Delivery& delivery) {
    if (const auto* request = std::get_if<channel::ProfileRequest>(&delivery.message)) {
      request_ = *request;
      profile_end_ = out_.now + request->seconds;
    } else {
      named = std::get<Stragglers>(delivery.message).ranks;
      ++announcements;
    }
  }

  int workers_;
  std::mt19937 random_;
  std::vector<agent::WorkerMeter> meters_;
  std::vector<channel::Figures> figures_;
  CoordinatorOutbox out_;
  std::optional<StragglerDetector> watch_;
  int steps_ = 0;
  double step_seconds_ = 0;
  double next_report_ = 1;
  std::optional<channel::ProfileRequest> request_;
  double profile_end_ = 0;
};

auto slow_by(double seconds, int first, int last) {
  return [=](int rank, int) { return rank >= first && rank <= last ? seconds : 0; };
}

}  // namespace

TEST_CASE(
    "a rank that is a tenth slower is named within 30 s, with its line, and is cleared once it is not") {
  for (unsigned seed = 0; seed < 40; ++seed) {
    CAPTURE(seed);
    const int nodes = 1 + static_cast<int>(seed % 4);
    const int slow = static_cast<int>(seed) % (2 * nodes);
    SampledJob job(nodes, 2, seed);
    job.run(seed);
    job.extra = slow_by(0.02, slow, slow);
    job.run(30);
    REQUIRE(job.named.size() == 1);
    CHECK(job.named[0].rank == slow);
    CHECK(job.named[0].where == "data.py:41 in decode");
    CHECK(std::abs(job.named[0].slowdown - 1.1) < 0.045);
    job.extra = slow_by(0, 0, 0);
    job.run(30);
    CHECK(job.named.empty());
  }
}

TEST_CASE("a slow host's ranks are named together, even if they are half of the job") {
  SampledJob job(2, 4, 0);
  job.extra = slow_by(0.1, 4, 7);
  job.run(30);
  const std::vector<std::string> lines = report::describe(job.named);
  REQUIRE(lines.size() == 1);
  CHECK(lines[0].starts_with("ranks 4-7 on gpu-01 slow the job by 5"));
}

TEST_CASE("evaluations on rank 0, a rank with less to do, and chance name nobody") {
  const std::vector<std::function<double(int, int)>> jobs{
      slow_by(0, 0, 0), slow_by(0.05, 1, 7),
      [](int rank, int step) { return rank == 0 && step % 5 == 0 ? 0.5 : 0; },
      [](int rank, int step) { return rank == step % 8 ? 0.03 : 0; }};
  for (unsigned seed = 0; seed < 8; ++seed) {
    CAPTURE(seed);
    SampledJob job(4, 2, seed);
    job.extra = jobs[seed % jobs.size()];
    job.run(1200);
    CHECK(job.announcements == 0);
  }
}

TEST_CASE("a rank that is short of a core is named only if the others are on another machine") {
  for (const bool is_one_machine : {false, true}) {
    SampledJob job(2, 1, 0);
    job.is_one_machine = is_one_machine;
    job.extra = slow_by(0.1, 1, 1);
    job.amend = [](report::RankTiming& timing) { timing.cpu_wait = timing.rank == 1 ? 0.35 : 0; };
    job.run(60);
    CHECK(job.named.empty() == is_one_machine);
  }
}

TEST_CASE("a late host is a straggler only if its GPU runs dry, and a throttled GPU is told of") {
  for (const double use : {0.99, 0.7}) {
    SampledJob job(2, 1, 0);
    job.extra = slow_by(0.1, 1, 1);
    job.amend = [use](report::RankTiming& timing) {
      timing.on_gpu = true;
      timing.gpu_use = timing.rank == 1 ? use : 1;
      timing.throttled_by = "heat";
    };
    job.run(60);
    REQUIRE(job.named.size() == (use < 0.9 ? 1 : 0));
    for (const std::string& line : report::describe(job.named)) CHECK(line.ends_with("throttled by heat)"));
  }
}

TEST_CASE("a profile that names frames which it lacks is left out") {
  CoordinatorOutbox out;
  StragglerDetector watch(out, 0, {{"a", {"a", 0, 0, 2}}});
  watch.profile("a", {.id = 7, .profile_seconds = 1});
  watch.receive(0, Profiled{0, 0, {.id = 1, .samples = 1, .stacks = {{{5}, false, 1}}}});
  watch.receive(0, Profiled{0, 1, {.id = 1, .samples = 1, .frames = {{}}, .stacks = {{{0}, false, 1}}}});
  watch.advance();
  const auto& answer = std::get<Answer>(out.deliveries.back().message);
  REQUIRE(answer.profiles.size() == 1);
  CHECK(answer.profiles[0].rank == 1);
}

}  // namespace dtrain::rendezvous
