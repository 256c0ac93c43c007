#pragma once

// What surrounds the real Participants in a simulation: machines, TCP, etcd, disks and workers, on one clock.
// It holds no decision of dtrain's.

#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <random>
#include <set>

#include "dtrain/launcher/rendezvous/participant.hpp"
#include "fake_etcd.hpp"
#include "workers.hpp"

namespace dtrain::rendezvous {

using Event = std::function<void()>;
struct Connection;

/// A launcher, or `dtrain store`.
struct Process {
  enum class State { kRunning, kSuspended, kSuspendedWithWorkers, kGone };

  std::string name;
  int machine = 0;
  State state = State::kRunning;
  std::optional<Participant> participant;
  Outbox store_out;
  std::optional<CoordinatorHost> store;

  FakeWorkers workers;
  int generation = 0;   ///< Rises with each order to the workers, which voids what was due from the last.
  bool broken = false;  ///< Its workers fail at once, for good.

  uint16_t port = 0;
  std::map<ConnectionId, std::shared_ptr<Connection>> dialled;
  std::map<NodeId, std::shared_ptr<Connection>> joined;
  std::vector<std::shared_ptr<Connection>> accepted;
  std::deque<Event> backlog;  ///< What came while it was suspended.
  double etcd_free = 0;
  double wake = kNever;

  bool gone() const { return state == State::kGone; }
  const Node& node() const { return participant->node(); }
  Coordinator* coordinator(double now) {
    return store ? &store->coordinator() : participant->link(now).coordinator();
  }
};

class World {
 public:
  /// The endpoint is on machine 0, unless `dtrain store` has it, on this one. So has etcd.
  static constexpr int kServer = 99;
  struct Setup {
    Backend backend = Backend::kDynamic;
    bool has_store = false;
    bool shared_home = false;
    Rules rules;
    double shutdown_timeout = 10;
    bool traces = false;
  };
  struct Observer {
    /// Before the action takes effect. `batch` is all that was decided with it.
    std::function<void(Process&, const NodeAction&, const std::vector<Action>& batch)> on_action;
    std::function<void(Process&, const Ending&)> on_ending_recorded;
    std::function<void(Process&)> on_decided;
  };

  World(unsigned seed, Setup setup, Observer observer);
  ~World();

  Process& launch(int machine, const std::vector<std::string>& command, const std::string& obstacle = "");
  Process& launch_store();
  /// Runs `event` in the process, now or when it is resumed, and lets it decide.
  void tell(Process& process, const Event& event);
  /// Tells it of a change to its workers.
  void report(Process& process);
  void kill(Process& process);
  void resume(Process& process);
  /// Packets from one machine to another are dropped while this has been called more often with 1 than -1.
  void block(int from, int to, int change);
  bool passes(int from, int to) const;
  bool linked(int one, int other) const { return passes(one, other) && passes(other, one); }

  void after(double seconds, Event event);
  /// Returns false when nothing is left to happen.
  bool step();
  void trace(const std::string& text) const;
  int pick(int lowest, int highest) { return std::uniform_int_distribution(lowest, highest)(random_); }
  double between(double lowest, double highest) {
    return std::uniform_real_distribution(lowest, highest)(random_);
  }

  const Setup setup;
  double now = 0;
  std::list<Process> processes;
  std::set<int> firewalled;  ///< Machines that reach others only on the coordinator's port.

 private:
  // world.cpp
  void decide(Process& process);
  void perform(Process& process, NodeAction action);
  void perform(Process& process, NetworkAction action);
  void stop_workers(Process& process, double seconds);
  void call_etcd(Process& process, EtcdCall call);
  void listen(Process& process, bool only_at_endpoint);

  // world_network.cpp
  void dial(Process& process, const Dial& order, int tries);
  void carry(const std::shared_ptr<Connection>& connection, int from, Event arrival);
  void flow(const std::shared_ptr<Connection>& connection, int from);
  void send_up(Process& process, Send order);
  void on_up(const std::shared_ptr<Connection>& connection, Up message);
  void send_down(Process& process, const Delivery& delivery);
  void beat(const std::shared_ptr<Connection>& connection, int end);
  void on_silence(const Connection& connection, int end, bool silent) const;
  void close(const std::shared_ptr<Connection>& connection, int end);
  std::string& endings_on(int machine) { return homes_[setup.shared_home ? 0 : machine]; }
  double latency() { return pick(0, 40) == 0 ? between(0, 0.2) : between(0, 0.002); }

  struct Timed {
    double time;
    uint64_t order;
    Event event;
    bool operator>(const Timed& other) const {
      return std::tie(time, order) > std::tie(other.time, other.order);
    }
  };
  std::vector<Timed> events_;
  uint64_t added_ = 0;
  std::mt19937 random_;
  Observer observer_;
  std::map<std::pair<int, int>, int> blocks_;
  std::vector<std::weak_ptr<Connection>> connections_;
  std::map<int, std::string> homes_;
  FakeEtcd etcd_;
};

inline constexpr uint16_t kEndpointPort = 29400;
inline std::string address_of(int machine, uint16_t port) {
  return "m" + std::to_string(machine) + ":" + std::to_string(port);
}

/// One TCP connection. End 0 has dialled end 1.
struct Connection {
  struct End {
    Process* process = nullptr;
    bool open = true;
    int missed_beats = 0;
    /// Under way to the other end, each with its time of arrival.
    std::deque<std::pair<double, Event>> sent;
  };
  std::array<End, 2> ends;
  ConnectionId id = 0;
  NodeId node;
  double last_beat = -kNever;
};

}  // namespace dtrain::rendezvous
