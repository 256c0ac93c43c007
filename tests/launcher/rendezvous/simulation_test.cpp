// Random schedules of joins, failures, deaths, delays and partitions, with the invariants that every one
// keeps.

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <random>
#include <set>

#include <catch2/catch_test_macros.hpp>

#include "dtrain/launcher/rendezvous/coordinator.hpp"
#include "model_node.hpp"

namespace dtrain::rendezvous {
namespace {

constexpr double kFaultSeconds = 60;
constexpr double kTrainingSeconds = 20;
constexpr double kJoinTimeout = 30;

struct Host {
  ModelNode node;
  bool alive = true;
  bool partitioned = false;
  bool suspected = false;  ///< The coordinator has been told that it is silent, since its last Start.
  int connection = 0;
  double up_free = 0;  ///< Messages arrive in order, so none before these times.
  double down_free = 0;
  std::deque<std::function<void()>> held;
};

/// What happened over all schedules, to show that they reach the hard cases.
struct Tally {
  std::map<report::Outcome, int> outcomes;
  int restarts = 0;
  int resizes = 0;
  int evicted_while_running = 0;
};

class Simulation {
 public:
  Simulation(unsigned seed, Tally& tally) : random_(seed), tally_(tally) {
    rules_ = {.min_nodes = pick(1, 3),
              .fixed_ranks = pick(0, 2) == 0,
              .max_restarts = pick(0, 5),
              .join_timeout = kJoinTimeout,
              .last_call = 2};
    rules_.max_nodes = rules_.min_nodes + (rules_.fixed_ranks ? 0 : pick(0, 3));
    for (int rank = 0; rank < rules_.max_nodes; ++rank) after(between(0, 4), [this, rank] { join(rank); });
    for (int faults = pick(0, 10); faults > 0; --faults) {
      after(between(0, kFaultSeconds), [this] { inject(); });
    }
  }

  void run() {
    while (!events_.empty() || coordinator_.deadline() != kNever) {
      const bool is_event = !events_.empty() && events_.begin()->first <= coordinator_.deadline();
      now_ = is_event ? events_.begin()->first : coordinator_.deadline();
      if (is_event) events_.extract(events_.begin()).mapped()();
      for (const Delivery& delivery : coordinator_.advance(now_)) send_down(delivery);
      check_new_attempt();
      // Once faults cease, each attempt that is left may need its backoff, a join timeout and its training.
      if (now_ > kFaultSeconds + 4 * (kJoinTimeout + kTrainingSeconds)) FAIL("the job does not end");
    }
    check_end();
  }

 private:
  int pick(int lowest, int highest) { return std::uniform_int_distribution(lowest, highest)(random_); }
  double between(double lowest, double highest) {
    return std::uniform_real_distribution(lowest, highest)(random_);
  }
  double latency() { return pick(0, 20) == 0 ? between(0, 1.5) : between(0, 0.01); }
  void after(double seconds, std::function<void()> event) {
    events_.emplace(now_ + seconds, std::move(event));
  }

  void join(int rank) {
    if (coordinator_.finished()) return;
    const NodeId id = std::to_string(hosts_.size());
    Host& host = hosts_[id];
    host.node.join = {.node = id, .rules = rules_, .host = id, .workers = pick(1, 4)};
    if (rules_.fixed_ranks) host.node.join.node_rank = rank;
    host.node.said = {host.node.join};
    send_up(host);
  }

  /// Runs `arrive` after a delay, unless the connection is replaced first. A partition holds it back.
  void carry(Host& host, double& free_at, const std::function<void()>& arrive) {
    free_at = std::max(free_at, now_ + latency());
    events_.emplace(free_at, [&host, arrive, connection = host.connection] {
      if (connection == host.connection) host.partitioned ? host.held.push_back(arrive) : arrive();
    });
  }

  void send_up(Host& host) {
    for (const Up& message : std::exchange(host.node.said, {})) {
      carry(host, host.up_free,
            [this, &host, message] { coordinator_.receive(host.node.join.node, message, now_); });
    }
    if (host.node.ended()) kill(host);
  }

  void send_down(const Delivery& delivery) {
    if (const auto* start = std::get_if<Start>(&delivery.message);
        start != nullptr && start->attempt() >= attempts_) {
      new_seats_.emplace_back(delivery.to.front(), *start);
    }
    for (const NodeId& id : delivery.to) {
      Host& host = hosts_.at(id);
      carry(host, host.down_free, [this, &host, message = delivery.message] { hear(host, message); });
    }
  }

  void hear(Host& host, const Down& message) {
    if (!host.alive) return;
    const bool was_idle = !host.node.start;
    host.node.hear(message);
    if (was_idle && host.node.start) {
      after(between(1, kTrainingSeconds), [this, &host, attempt = host.node.start->attempt()] {
        if (host.alive && host.node.has_workers() && host.node.start->attempt() == attempt) {
          host.node.succeed();
        }
        send_up(host);
      });
    }
    send_up(host);
  }

  void kill(Host& host) {
    if (!std::exchange(host.alive, false)) return;
    carry(host, host.up_free, [this, &host] { coordinator_.disconnected(host.node.join.node, now_); });
  }

  void partition(Host& host) {
    host.partitioned = true;
    const double length = between(0, 1.5 * kJoinTimeout);
    if (length > rules_.silence) {
      after(rules_.silence, [this, &host] {
        host.suspected = true;
        coordinator_.fell_silent(host.node.join.node, now_);
      });
    }
    after(length, [this, &host, redial = length > rules_.silence && pick(0, 1) == 0] {
      host.partitioned = false;
      const auto held = std::exchange(host.held, {});
      if (redial && host.alive) {
        ++host.connection;
        host.node.said = {host.node.join};
        return send_up(host);
      }
      coordinator_.heard_again(host.node.join.node);
      for (const auto& arrive : held) arrive();
    });
  }

  void inject() {
    const int fault = pick(0, 7);
    if (fault <= 1 || hosts_.empty()) return join(pick(0, rules_.max_nodes - 1));
    Host& host = std::next(hosts_.begin(), pick(0, static_cast<int>(hosts_.size()) - 1))->second;
    if (!host.alive) return;
    if (fault == 2) kill(host);
    if (fault == 3 && !host.node.leaving) host.node.leave({.signal = SIGTERM, .preempted = true});
    if (fault == 4 && host.node.has_workers()) host.node.fail({.signal = SIGKILL});
    if (fault == 5 && host.node.has_workers()) host.node.fail({.code = 1});
    if (fault >= 6 && !host.partitioned) partition(host);
    send_up(host);
  }

  void check_new_attempt() {
    if (new_seats_.empty()) return;
    const auto seats = std::exchange(new_seats_, {});
    const Start& first = seats.front().second;
    REQUIRE(first.attempt() == attempts_++);
    REQUIRE((first.job.restarts >= restarts_ &&
             first.job.restarts <= std::min(restarts_ + 1, rules_.max_restarts)));
    REQUIRE((std::ssize(seats) >= rules_.min_nodes && std::ssize(seats) <= rules_.max_nodes));
    tally_.restarts += first.job.restarts - std::exchange(restarts_, first.job.restarts);
    tally_.resizes += !order_.empty() && order_.size() != seats.size() ? 1 : 0;

    int next_rank = 0;
    std::vector<NodeId> order;
    for (const auto& [id, start] : seats) {
      REQUIRE((start.seat.first_rank == next_rank && start.seat.node_rank == std::ssize(order) &&
               start.attempt() == first.attempt()));
      REQUIRE(hosts_.at(id).node.join.node_rank.value_or(start.seat.node_rank) == start.seat.node_rank);
      next_rank += hosts_.at(id).node.join.workers;
      order.push_back(id);
    }
    REQUIRE(next_rank == first.world_size);
    REQUIRE(survivors(order, order_) == survivors(order_, order));
    check_no_other_attempt_lives(order);
    order_ = std::move(order);
  }

  /// Workers of an earlier attempt run only on a node that was evicted and cannot know it yet.
  void check_no_other_attempt_lives(const std::vector<NodeId>& members) {
    for (auto& [id, host] : hosts_) {
      const bool member = std::ranges::count(members, id) > 0;
      if (host.alive && host.node.has_workers()) {
        REQUIRE((host.suspected && !member));
        ++tally_.evicted_while_running;
      }
      if (member && !host.partitioned) host.suspected = false;
    }
  }

  std::vector<NodeId> survivors(std::vector<NodeId> order, const std::vector<NodeId>& other) const {
    std::erase_if(order, [&](const NodeId& id) {
      return std::ranges::count(other, id) == 0 || hosts_.at(id).suspected;
    });
    return order;
  }

  void check_end() {
    std::set<int> exit_codes;
    for (const auto& [id, host] : hosts_) {
      REQUIRE((!host.alive || !coordinator_.knows(id)));  // Unless it came too late to be let in.
      if (!host.node.verdict || host.node.leaving) continue;
      if (exit_codes.insert(host.node.verdict->exit_code).second) {
        ++tally_.outcomes[host.node.verdict->outcome];
      }
    }
    REQUIRE(exit_codes.size() <= 1);
  }

  std::mt19937 random_;
  Tally& tally_;
  Rules rules_;
  Coordinator coordinator_{"launch"};
  std::map<NodeId, Host> hosts_;
  std::multimap<double, std::function<void()>> events_;
  double now_ = 0;

  std::vector<std::pair<NodeId, Start>> new_seats_;
  std::vector<NodeId> order_;
  int attempts_ = 0;
  int restarts_ = 0;
};

}  // namespace

TEST_CASE("every random schedule keeps the invariants and ends") {
  Tally tally;
  for (unsigned seed = 0; seed < 10000; ++seed) {
    CAPTURE(seed);
    Simulation(seed, tally).run();
  }
  for (const auto outcome :
       {report::Outcome::kSucceeded, report::Outcome::kFailed, report::Outcome::kStopped}) {
    CHECK(tally.outcomes[outcome] > 50);
  }
  CHECK(tally.restarts > 1000);
  CHECK(tally.resizes > 1000);
  CHECK(tally.evicted_while_running > 100);
}

}  // namespace dtrain::rendezvous
