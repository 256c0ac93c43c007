#include "world.hpp"

#include <fmt/format.h>

#include "dtrain/common/overloaded.hpp"

namespace dtrain::rendezvous {
namespace {

constexpr double kEtcdTimeout = 1.5;

}  // namespace

World::World(unsigned seed, Setup setup, Observer observer)
    : setup(std::move(setup)), random_(seed), observer_(std::move(observer)) {}

World::~World() {
  for (const auto& weak : connections_) {
    if (const auto connection = weak.lock()) {
      connection->ends = {};  // What is under way holds its connection.
    }
  }
}

void World::after(double seconds, Event event) {
  events_.push_back({now + std::max(seconds, 0.0), added_++, std::move(event)});
  std::ranges::push_heap(events_, std::greater());
}

bool World::step() {
  if (events_.empty()) return false;
  std::ranges::pop_heap(events_, std::greater());
  const Timed next = std::move(events_.back());
  events_.pop_back();
  now = next.time;
  next.event();
  return true;
}

void World::trace(const std::string& text) const {
  if (setup.traces) fmt::print("{:8.3f} {:.230}\n", now, text.substr(0, text.find('\n')));
}

Process& World::launch(int machine, const std::vector<std::string>& command, const std::string& obstacle) {
  Process& process = processes.emplace_back();
  process.name = fmt::format("p{}@m{}", processes.size(), machine);
  process.machine = machine;
  Join join{.node = fmt::format("p{}.", processes.size()),
            .rules = setup.rules,
            .host = fmt::format("m{}", machine),
            .workers = pick(1, 2),
            .command = CommandDigest::of(command),
            .obstacle = obstacle};
  if (setup.rules.fixed_ranks) join.node_rank = machine % setup.rules.max_nodes;
  process.participant.emplace(
      Node::Setup{.join = std::move(join),
                  .shutdown_timeout = setup.shutdown_timeout,
                  .evidence = [&process](bool) { return process.workers.seen; }},
      CoordinatorLink::Setup{
          .backend = setup.backend, .endpoint = "the endpoint", .endings = endings_on(machine)},
      now);
  trace(fmt::format("{} is launched with {}", process.name, command.back()));
  decide(process);
  return process;
}

Process& World::launch_store() {
  Process& process = processes.emplace_back();
  process.name = fmt::format("store{}", processes.size());
  process.machine = kServer;
  process.port = kEndpointPort;
  process.store_out.now = now;
  process.store.emplace(process.store_out,
                        Coordinator::Setup{.id = process.name, .endings = read_endings(endings_on(kServer))},
                        nullptr,
                        /*records_all=*/false);
  return process;
}

void World::tell(Process& process, const Event& event) {
  if (process.gone()) return;
  if (process.state != Process::State::kRunning) return process.backlog.push_back(event);
  event();
  decide(process);
}

void World::report(Process& process) {
  tell(process, [this, &process] { process.participant->node(now).on_workers(process.workers.status()); });
}

void World::resume(Process& process) {
  if (process.gone()) return;
  process.state = Process::State::kRunning;
  // Its timers may fire before its sockets are read, or after.
  if (pick(0, 1) == 0) decide(process);
  for (const Event& event : std::exchange(process.backlog, {})) tell(process, event);
  tell(process, [] {});
}

void World::kill(Process& process) {
  process.state = Process::State::kGone;
  process.workers.phase = WorkerPhase::kStopped;
  process.port = 0;
  for (const auto& [id, connection] : process.dialled) close(connection, 0);
  for (const auto& connection : process.accepted) close(connection, 1);
}

void World::decide(Process& process) {
  std::vector<Action> actions;
  double wake = kNever;
  if (process.store) {
    process.store_out = {{.now = now}};
    process.store->advance();
    if (process.store->job_is_over()) {
      process.store->serve_next_job(fmt::format("{}.{}", process.name, added_));
    }
    actions = std::exchange(process.store_out.actions, {});
    wake = process.store_out.wake;
  } else {
    actions = process.participant->advance(now);
    wake = process.participant->deadline();
  }
  for (const Action& action : actions) {
    if (const auto* own = std::get_if<NodeAction>(&action)) observer_.on_action(process, *own, actions);
    std::visit([&](const auto& each) { perform(process, each); }, action);
  }
  observer_.on_decided(process);
  if (wake >= process.wake) return;
  process.wake = wake;
  after(wake - now + 1e-9, [this, &process, wake] {
    if (process.wake != wake) return;
    process.wake = kNever;
    if (process.state == Process::State::kRunning) decide(process);
  });
}

void World::stop_workers(Process& process, double seconds) {
  process.workers.signal();
  after(seconds, [this, &process, generation = ++process.generation] {
    if (process.generation != generation || process.gone()) return;
    if (process.state == Process::State::kSuspendedWithWorkers) return stop_workers(process, 0.5);
    process.workers.end();
    report(process);
    if (!process.node().verdict()) return;
    tell(process, [this, &process] { process.participant->node(now).on_dismissed(); });
  });
}

void World::perform(Process& process, NodeAction action) {
  const auto later = [&](double seconds, const std::function<void(Node&)>& event) {
    after(seconds, [this, &process, event] {
      tell(process, [=, this, &process] { event(process.participant->node(now)); });
    });
  };
  const auto note = [&](const std::string& text) { trace(fmt::format("{} {}", process.name, text)); };
  std::visit(
      Overloaded{
          [&](StartWorkers& order) {
            note(fmt::format("starts attempt {} of {}", order.start.attempt, order.start.launch));
            process.workers = FakeWorkers(std::move(order.start));
            after(0.01, [this, &process, generation = ++process.generation] {
              if (process.generation != generation) return;
              if (process.broken) process.workers.seen.ranks[0].start_error = "it is broken";
              report(process);
            });
          },
          [&](StopWorkers& order) {
            if (order.signal == SIGKILL) return perform(process, KillWorkers{});
            note("signals its workers");
            process.workers.suspended = false;
            stop_workers(process, pick(0, 2) == 0 ? between(0, setup.shutdown_timeout) : between(0, 0.1));
          },
          [&](KillWorkers&) {
            note("kills its workers");
            process.workers.suspended = true;
            stop_workers(process, 0.005);
          },
          [&](SuspendWorkers& order) {
            note(order.suspend ? "suspends its workers" : "resumes its workers");
            process.workers.suspended = order.suspend;
          },
          [&](SampleWorkers& order) {
            later(0.01, [id = order.survey.id](Node& node) { node.on_sampled(id); });
          },
          [&](DismissWorkers&) {
            if (!process.workers.alive()) later(0.001, [](Node& node) { node.on_dismissed(); });
          },
          [&](OpenPort&) {
            later(0, [&process](Node& node) { node.pass_on(PortOpen{std::to_string(process.machine)}); });
          },
          [&](TestLinks& order) {
            LinksTested result;
            for (const std::string& address : order.addresses) {
              const int peer = std::stoi(address);
              result.reached.push_back(peer == process.machine ||
                                       (linked(process.machine, peer) && !firewalled.contains(peer) &&
                                        !firewalled.contains(process.machine)));
            }
            later(between(0, kLinkSeconds), [result](Node& node) { node.pass_on(result); });
          },
          [&](Say& say) { note("says: " + say.text); },
          [&](ExitLauncher& exit) {
            note(fmt::format("exits with {}: {}", exit.verdict.exit_code, exit.verdict.reason));
            kill(process);
          },
          [](auto&) {},
      },
      action);
}

void World::perform(Process& process, NetworkAction action) {
  std::string& home = endings_on(process.machine);
  const auto later = [&](const std::function<void(CoordinatorLink&)>& event) {
    after(latency(), [this, &process, event] {
      tell(process, [=, this, &process] { event(process.participant->link(now)); });
    });
  };
  std::visit(
      Overloaded{
          [&](Dial& order) {
            process.dialled[order.connection] = nullptr;
            dial(process, order, 0);
          },
          [&](Send& order) { send_up(process, std::move(order)); },
          [&](Close& order) {
            if (const auto entry = process.dialled.extract(order.connection)) close(entry.mapped(), 0);
          },
          [&](Listen& order) { listen(process, order.only_at_endpoint); },
          [&](StopListening&) { process.port = 0; },
          [&](ResetStore&) {},
          [&](Delivery& delivery) { send_down(process, delivery); },
          [&](EtcdCall& call) { call_etcd(process, std::move(call)); },
          [&](ReadEndings&) { later([endings = home](CoordinatorLink& link) { link.on_endings(endings); }); },
          [&](WriteEnding& order) {
            home = add_ending(home, order.ending);
            observer_.on_ending_recorded(process, order.ending);
            if (!process.store) later([](CoordinatorLink& link) { link.on_ending_written(); });
          },
      },
      action);
}

void World::listen(Process& process, bool only_at_endpoint) {
  const auto open = [this, &process, only_at_endpoint] {
    const bool by_etcd = setup.backend == Backend::kEtcd;
    CoordinatorLink::Listening result{.at_endpoint = !by_etcd && !setup.has_store && process.machine == 0};
    const auto port = static_cast<uint16_t>(by_etcd ? 30000 + added_ % 30000 : kEndpointPort);
    const bool taken = std::ranges::any_of(processes, [&](const Process& other) {
      return other.machine == process.machine && other.port == port;
    });
    if (!taken && (result.at_endpoint || !only_at_endpoint)) result.port = process.port = port;
    if (setup.backend == Backend::kStatic && !result.at_endpoint && process.node().join().node_rank == 0) {
      result.mistake = "it is not the endpoint's host";
    }
    process.participant->link(now).on_listening(result);
  };
  after(latency() / 2, [this, &process, open] { tell(process, open); });
}

/// A call that is cut off on its way back has still taken effect.
void World::call_etcd(Process& process, EtcdCall call) {
  const double begins = std::max(now, process.etcd_free) + latency();
  const bool arrives =
      passes(process.machine, kServer) && (passes(kServer, process.machine) || pick(0, 1) == 0);
  const bool answered = arrives && linked(process.machine, kServer);
  process.etcd_free = begins + (answered ? latency() + 1e-6 : kEtcdTimeout);
  const auto reply = std::make_shared<EtcdReply>();
  after(begins - now, [=, this, &process, call = std::move(call)] {
    if (arrives) *reply = etcd_.apply(call, now);
    for (const auto& [key, value] : reply->succeeded ? call.writes : EtcdCall::Values()) {
      trace(fmt::format("{} writes {}: {}", process.name, key, key == "coordinator" ? value : ""));
      if (key == "ended") observer_.on_ending_recorded(process, read_endings(value).back());
    }
    reply->own_host = fmt::format("m{}", process.machine);
    if (!answered) *reply = {.problem = "etcd does not answer"};
  });
  after(process.etcd_free - now, [this, &process, reply] {
    tell(process, [this, &process, reply] { process.participant->link(now).on_etcd(*reply); });
  });
}

}  // namespace dtrain::rendezvous
