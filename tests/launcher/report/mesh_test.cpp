// Simulated jobs on meshes of two and three dimensions, each with one planted fault.

#include <algorithm>
#include <map>
#include <random>

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <fmt/ranges.h>

#include "job.hpp"

namespace dtrain::report {
namespace {

struct Call {
  std::string name;  ///< A collective's, or "send", "recv" or "sleep".
  std::string dimension;
  Ranks ranks;  ///< The group's members, or the peer.
  int size = 0;

  bool is_message() const { return name == "send" || name == "recv"; }
  bool operator==(const Call&) const = default;
};

/// Every call blocks until all that it needs have made the same one.
class MeshJob {
 public:
  MeshJob(int stages, int replicas, int shards, int steps, bool ends_in_barrier)
      : programs_(static_cast<size_t>(stages) * replicas * shards), next_(programs_.size()) {
    const int stage_size = replicas * shards;
    for (int rank = 0; rank < size(); ++rank) {
      const Call tp{"all_reduce", "tp", along(rank, 1, shards), 64};
      const Call dp{"all_reduce", "dp", along(rank, shards, replicas), 500};
      for (int step = 0; step < steps; ++step) {
        if (rank >= stage_size) programs_[rank].push_back({"recv", "", {rank - stage_size}});
        programs_[rank].push_back(tp);
        if (rank + stage_size < size()) programs_[rank].push_back({"send", "", {rank + stage_size}});
        programs_[rank].push_back(dp);
      }
      if (ends_in_barrier) programs_[rank].push_back({"barrier", "", along(rank, 1, size())});
    }
  }

  int size() const { return static_cast<int>(programs_.size()); }
  std::vector<Call>& program(int rank) { return programs_[rank]; }

  /// Runs until no rank can go on.
  Job run() {
    for (bool moved = true; std::exchange(moved, false);) {
      for (int rank = 0; rank < size(); ++rank) moved = advance(rank) || moved;
    }
    Job job(size());
    job.evidence.waited_seconds = 60;
    for (int rank = 0; rank < size(); ++rank) {
      at(rank) == nullptr ? job.exits(rank, 0) : void(job[rank].sample = sample(rank));
    }
    return job;
  }

 private:
  static Ranks along(int rank, int stride, int count) {
    Ranks members(count);
    for (int index = 0; index < count; ++index) {
      members[index] = rank + (index - rank / stride % count) * stride;
    }
    return members;
  }

  const Call* at(int rank) const {
    return next_[rank] < programs_[rank].size() ? &programs_[rank][next_[rank]] : nullptr;
  }

  bool advance(int rank) {
    const Call* call = at(rank);
    if (call == nullptr || call->name == "sleep" || call->name == "recv") return false;
    const Call wanted = call->is_message() ? Call{"recv", "", {rank}} : *call;
    const auto is_there = [&](int other) { return at(other) != nullptr && *at(other) == wanted; };
    if (!std::ranges::all_of(call->ranks, is_there)) return false;
    if (call->is_message()) ++next_[rank];
    for (const int other : call->ranks) ++next_[other];
    return true;
  }

  channel::WorkerSample sample(int rank) const {
    std::map<std::string, channel::Collective> latest;
    for (size_t index = 0; index <= next_[rank]; ++index) {
      const Call& call = programs_[rank][index];
      if (call.is_message() || call.name == "sleep") continue;
      const bool is_world = call.dimension.empty();
      channel::Collective& collective = latest[call.dimension];
      collective = {.group = is_world ? "0" : fmt::format("{}", call.ranks),
                    .name = call.name,
                    .sequence = collective.sequence + 1,
                    .inputs = fmt::format("Float[{}]", call.size),
                    .pending = index == next_[rank],
                    .members = is_world ? Ranks() : call.ranks,
                    .label = call.dimension};
    }
    const Call& call = *at(rank);
    channel::WorkerSample sample{.stack = fmt::format("  File \"train.py\", line 9, in {}\n", call.name),
                                 .waiting = call.name != "sleep"};
    for (const auto& [dimension, collective] : latest) sample.collectives.push_back(collective);
    if (call.is_message()) sample.peer = call.ranks[0];
    return sample;
  }

  std::vector<std::vector<Call>> programs_;
  std::vector<size_t> next_;
};

}  // namespace

TEST_CASE("on a mesh, the guilty rank is blamed and no bystander") {
  enum Fault : uint8_t { kStray, kOddStray, kMissing, kMisshapen, kLostSend, kSleep, kFaults };
  for (unsigned seed = 0; seed < 1000; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](size_t bound) { return static_cast<int>(random() % bound); };
    const auto fault = static_cast<Fault>(seed % kFaults);
    const int stages = fault == kLostSend ? 2 + below(2) : 1 + below(3);
    const std::array shape{stages, 2 + below(3), 2 + below(3), 2 + below(4), below(2)};
    MeshJob mesh(shape[0], shape[1], shape[2], shape[3], shape[4] == 1);

    int guilty = 0;
    int place = 0;
    const auto fits = [&](const Call& call) {
      return fault == kLostSend ? call.name == "send" : call.size > 0;
    };
    do {
      guilty = below(mesh.size());
      place = below(mesh.program(guilty).size());
    } while (!fits(mesh.program(guilty)[place]));
    std::vector<Call>& program = mesh.program(guilty);
    Call call = program[place];
    if (fault == kOddStray) call.size = 1;
    if (fault == kMisshapen) program[place].size = 7;
    if (fault == kMissing || fault == kLostSend) program.erase(program.begin() + place);
    if (fault == kStray || fault == kOddStray) program.insert(program.begin() + place, call);
    if (fault == kSleep) program.insert(program.begin() + place, {"sleep"});

    // Where only two ranks disagree, nothing may tell which of them is right.
    Ranks allowed{guilty};
    if (fault != kSleep && call.ranks.size() <= 2) allowed.append_range(call.ranks);
    const Cause cause = mesh.run().cause();
    INFO(fmt::format("seed {}, fault {}, shape {}: rank {} at {} in {}; blamed {}: {}", seed, +fault, shape,
                     guilty, place, call.ranks, cause.ranks, cause.message));
    CHECK(std::ranges::contains(cause.ranks, guilty));
    CHECK(std::ranges::all_of(cause.ranks, [&](int rank) { return std::ranges::contains(allowed, rank); }));
  }
}

TEST_CASE("a group appears under its mesh name, with its members") {
  MeshJob mesh(1, 2, 2, 1, /*ends_in_barrier=*/true);
  mesh.program(3).front().size = 1;
  CHECK_THAT(mesh.run().cause().message,
             Catch::Matchers::StartsWith("collective 1 of group tp (ranks 2-3) differs"));
}

}  // namespace dtrain::report
