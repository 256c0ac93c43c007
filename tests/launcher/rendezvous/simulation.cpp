// The random faults of one schedule, and the training that they disturb.

#include "simulation.hpp"

#include <fmt/format.h>

#include "referee.hpp"

namespace dtrain::rendezvous {
namespace {

constexpr double kFaultSeconds = 50;
constexpr double kJoinTimeout = 30;
constexpr double kTickSeconds = 0.5;
constexpr double kCollectiveTimeout = 15;
/// Once faults cease, each attempt that is left may need a timeout, a stop, a wait and its training.
constexpr double kLastSecond = kFaultSeconds + 600;

World::Setup random_setup(unsigned seed, bool traces) {
  std::mt19937 random(seed);
  const auto pick = [&](int lowest, int highest) {
    return std::uniform_int_distribution(lowest, highest)(random);
  };
  const int kind = pick(0, 7);
  const Backend others = kind <= 4 ? Backend::kDynamic : Backend::kEtcd;
  World::Setup setup{.backend = kind == 0 ? Backend::kStatic : others,
                     .has_store = kind == 1,
                     .shared_home = pick(0, 1) == 0,
                     .traces = traces};
  setup.rules = {.job_id = "job",
                 .min_nodes = pick(kind == 0 ? 2 : 1, 3),
                 .fixed_ranks = kind == 0,
                 .max_restarts = pick(0, 5),
                 .join_timeout = kJoinTimeout,
                 .replacement_timeout = kJoinTimeout,
                 .last_call = pick(0, 1) * 3.0};
  setup.rules.max_nodes = std::max(2, setup.rules.min_nodes + (kind == 0 ? 0 : pick(0, 2)));
  return setup;
}

class Schedule {
 public:
  Schedule(unsigned seed, Tally& tally, bool traces)
      : tally_(tally), referee_(tally), world_(seed + 1, random_setup(seed, traces), referee_.observer()) {
    referee_.watch(world_);
    const Rules& rules = world_.setup.rules;
    world_.trace(fmt::format("backend {} store {} shared home {} nodes {}:{} restarts {}",
                             static_cast<int>(world_.setup.backend), world_.setup.has_store,
                             world_.setup.shared_home, rules.min_nodes, rules.max_nodes, rules.max_restarts));
    machines_ = rules.max_nodes + (rules.fixed_ranks ? 0 : world_.pick(0, 1));
    if (world_.setup.has_store) world_.launch_store();
    launch_all();
    for (int faults = world_.pick(0, 7); faults > 0; --faults) {
      world_.after(world_.between(0, kFaultSeconds), [this] { inject(); });
    }
    tick();
  }

  void run() {
    while (world_.step() && world_.now < kLastSecond) {
    }
    referee_.check_end();
  }

 private:
  void launch(int machine, bool broken = false) {
    const bool plainly = broken && world_.pick(0, 1) == 0;
    Process& process = world_.launch(machine, {"train.py", "--lr", std::to_string(edition_)},
                                     plainly ? "cannot open train.py" : "");
    process.broken = broken;
    referee_.on_launch(process, edition_);
  }

  void launch_all() {
    for (int machine = 0; machine < machines_; ++machine) {
      world_.after(world_.between(0, 2), [this, machine] { launch(machine); });
    }
  }

  /// Workers train while all those of their attempt do and can reach each other. Otherwise they time out.
  void tick() {
    referee_.check_overlaps();
    for (Process& process : world_.processes) {
      if (process.store || !process.workers.training() ||
          process.state >= Process::State::kSuspendedWithWorkers) {
        continue;
      }
      Training& training = training_[&process];
      if (std::exchange(training.generation, process.generation) != process.generation) {
        training = {process.generation};
      }
      const std::vector<Process*> peers = referee_.peers_of(process);
      const auto answers = [&](const Process* peer) {
        if (peer->workers.phase == WorkerPhase::kSucceeded) return true;
        const bool walled =
            world_.firewalled.contains(peer->machine) || world_.firewalled.contains(process.machine);
        return peer->workers.training() && peer->state < Process::State::kSuspendedWithWorkers &&
               world_.linked(peer->machine, process.machine) && (!walled || peer->machine == process.machine);
      };
      const bool whole =
          std::cmp_equal(peers.size(), process.workers.start.nodes) && std::ranges::all_of(peers, answers);
      training.waited = whole ? 0 : training.waited + kTickSeconds;
      training.done += whole ? kTickSeconds : 0;
      if (training.waited > kCollectiveTimeout) {
        process.workers.fail({.code = 1}, "RuntimeError: Application timeout caused pair closure\n");
      } else if (training.done > std::max(3.0, job_seconds_ - world_.now)) {
        process.workers.succeed();
      } else {
        continue;
      }
      world_.report(process);
    }
    const auto lives = [](const Process& process) { return !process.store && !process.gone(); };
    if (world_.now < kFaultSeconds + 2 * kJoinTimeout || std::ranges::any_of(world_.processes, lives)) {
      world_.after(kTickSeconds, [this] { tick(); });
    }
  }

  /// Half the time, one that hosts a coordinator.
  Process* victim() {
    std::vector<Process*> living;
    const bool wants_host = world_.pick(0, 1) == 0;
    for (Process& process : world_.processes) {
      if (process.gone()) continue;
      if (wants_host && process.coordinator(world_.now) != nullptr) return &process;
      living.push_back(&process);
    }
    return living.empty() ? nullptr : living[world_.pick(0, static_cast<int>(living.size()) - 1)];
  }

  void note(const std::string& fault, const Process& process) {
    referee_.on_fault();
    ++tally_["fault: " + fault];
    world_.trace(fmt::format("FAULT: {}, {}", fault, process.name));
  }

  void kill(Process& process) {
    if (process.gone()) return;
    note("SIGKILL", process);
    referee_.on_kill(process);
    world_.kill(process);
  }

  void signal(Process& process, Leave leave) {
    if (process.store) return kill(process);
    note(leave.whole_job ? "stop --all-nodes" : "a stop signal", process);
    referee_.on_signal(process);
    world_.tell(process, [this, &process, leave] { process.participant->node(world_.now).leave(leave); });
  }

  void bring_back(const Process& process) {
    if (!process.store && world_.pick(0, 2) == 0) return;
    world_.after(world_.pick(0, 1) == 0 ? world_.between(0, 0.5) : world_.between(0, 20), [this, &process] {
      referee_.on_fault();
      if (process.store) {
        world_.launch_store();
      } else if (process.gone()) {
        launch(process.machine);
      }
    });
  }

  void hide(const std::function<void(int)>& change) {
    const auto apply = [this, change](int by) {
      world_.trace(by > 0 ? "hidden" : "HEALED");
      referee_.on_hiding(by);
      change(by);
    };
    apply(1);
    world_.after(world_.pick(0, 2) == 0 ? world_.between(0, 6) : world_.between(0, 1.3 * kJoinTimeout),
                 [apply] { apply(-1); });
  }

  void partition(const Process& process) {
    const int sides = world_.pick(0, 3);
    const int reach = world_.pick(0, 3);
    std::vector<int> others;
    if (reach != 1) others.push_back(World::kServer);
    for (int machine = 0; machine < machines_ && reach != 2; ++machine) {
      if (reach != 3 || world_.pick(0, 1) == 0) others.push_back(machine);
    }
    note(sides < 2 ? "a partition" : "a one-sided partition", process);
    world_.trace(fmt::format("sides {} reach {}", sides, reach));
    hide([this, sides, others, own = process.machine](int change) {
      for (const int other : others) {
        if (sides != 2) world_.block(own, other, change);
        if (sides != 3) world_.block(other, own, change);
      }
    });
  }

  void suspend(Process& process) {
    if (process.state != Process::State::kRunning) return;
    note("SIGSTOP", process);
    hide([this, &process, state = static_cast<Process::State>(world_.pick(1, 2))](int change) {
      change > 0 ? void(process.state = state) : world_.resume(process);
    });
  }

  void fail_worker(Process& process) {
    if (process.store || !process.workers.training() || process.state != Process::State::kRunning) return;
    note("a worker's failure", process);
    process.workers.fail({.code = 9});
    referee_.on_failure(process);
    world_.report(process);
  }

  void relaunch(Process& process) {
    const bool all = world_.pick(0, 1) == 0;
    for (Process& each : world_.processes) {
      if (!each.store && (all || &each == &process)) kill(each);
    }
    edition_ += world_.pick(0, 2) > 0 ? 1 : 0;
    note("a relaunch", process);
    launch_all();
  }

  void inject() {
    Process* process = victim();
    if (process == nullptr) return;
    const Leave preempted{.signal = SIGTERM, .preempted = true};
    switch (world_.pick(0, 14)) {
      case 0:
        note("a newcomer", *process);
        return launch(world_.pick(0, machines_ - 1), /*broken=*/world_.pick(0, 1) == 0);
      case 1:
        kill(*process);
        return bring_back(*process);
      case 2:
      case 3:
        signal(*process, preempted);
        if (world_.pick(0, 1) == 0) world_.after(world_.between(0, 3), [=, this] { kill(*process); });
        return bring_back(*process);
      case 4:
        signal(*process, {.signal = SIGINT, .whole_job = world_.pick(0, 2) == 0});
        return bring_back(*process);
      case 5:
        if (world_.pick(0, 1) == 0) world_.after(world_.between(1.2, 3), [this] { inject(); });
        return fail_worker(*process);
      case 6:
        return fail_worker(*process);
      case 7:
      case 8:
        return suspend(*process);
      case 9:
        return relaunch(*process);
      case 10:
        if (process->store || !world_.firewalled.empty()) return;
        note("a firewall", *process);
        return void(world_.firewalled.insert(process->machine));
      case 11:
        if (world_.setup.backend != Backend::kEtcd || referee_.cut_from_etcd) return partition(*process);
        note("etcd out of reach for good", *process);
        referee_.cut_from_etcd = process->machine;
        return world_.block(process->machine, World::kServer, 1);
      default:
        return partition(*process);
    }
  }

  struct Training {
    int generation = 0;
    double done = 0;
    double waited = 0;
  };

  Tally& tally_;
  Referee referee_;
  World world_;
  double job_seconds_ = world_.between(20, 120);
  int machines_ = 0;
  int edition_ = 0;
  std::map<const Process*, Training> training_;
};

}  // namespace

std::string simulate(unsigned seed, Tally& tally, bool traces) try {
  Schedule(seed, tally, traces).run();
  return {};
} catch (const Referee::Broken& broken) {
  return broken.rule;
}

}  // namespace dtrain::rendezvous
