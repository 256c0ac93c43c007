#include "referee.hpp"

#include <fmt/format.h>

#include "dtrain/common/overloaded.hpp"
#include "dtrain/common/text.hpp"

namespace dtrain::rendezvous {
namespace {

/// After a partition, how long nodes may take to find each other: a few calls that were not answered.
constexpr double kContactSeconds = 12;
/// A launch does not wait for one that it cannot know of, and only the next announcement or call tells.
constexpr double kStrangerSeconds = 1.5;

bool at_work(const Process& process) {
  return process.workers.alive() && !process.workers.suspended &&
         process.state != Process::State::kSuspendedWithWorkers;
}

}  // namespace

World::Observer Referee::observer() {
  return {[this](auto& process, auto& action, auto& batch) { on_action(process, action, batch); },
          [this](const Process&, const Ending& ending) {
            Launch& launch = launches_[ending.launch];
            if (!launch.ending) std::tie(launch.ending, launch.ended_at) = std::pair(ending, world_->now);
          },
          [this](Process& process) { on_decided(process); }};
}

void Referee::require(bool holds, int rule, const Process& process, const std::string& complaint) const {
  if (!holds) {
    throw Broken{fmt::format("rule {} at {:.3f}: {} {}", rule, world_->now, process.name, complaint)};
  }
}

void Referee::on_launch(const Process& process, int edition) { launchers_[&process].edition = edition; }

void Referee::on_hiding(int change) {
  hidings_ += change;
  last_hiding_ = world_->now;
}

void Referee::on_fault() {
  // Until the Stop has reached every node, another fault may fairly be taken for the first.
  for (Attempt& attempt : attempts_) {
    if (world_->now - attempt.failed_at < 1.2) attempt.failed_at = kNever;
  }
  fault_before_ = std::exchange(last_fault_, world_->now);
}

void Referee::on_signal(const Process& process) {
  double& first = launchers_[&process].signalled_at;
  first = std::min(first, world_->now);
}

/// Without etcd, what a coordinator did while a node was hidden goes with it, if no other node carries it on.
void Referee::note_loss_of_coordinator() {
  if (world_->setup.backend == Backend::kEtcd || !hidden_within(kContactSeconds)) return;
  for (auto& [id, launch] : launches_) launch.lost_its_record = true;
}

void Referee::on_kill(Process& process) {
  if (process.coordinator(world_->now) != nullptr) note_loss_of_coordinator();
  if (process.store) return;
  on_exit(process, {});
}

void Referee::on_failure(const Process& process) {
  Attempt& attempt = *launchers_[&process].attempt;
  const bool healthy = std::ranges::all_of(attempt.members, [&](const Process* member) {
    return launchers_[member].attempt == &attempt && (member == &process || member->workers.training()) &&
           launchers_[member].signalled_at == kNever;
  });
  const bool quiet = world_->now - fault_before_ > 3 && !hidden_within(kContactSeconds);
  if (healthy && quiet && !cut_from_etcd && std::cmp_equal(attempt.members.size(), attempt.start.nodes)) {
    attempt.failed_at = world_->now;
  }
}

std::vector<Process*> Referee::peers_of(const Process& process) const {
  const Attempt& attempt = *launchers_.at(&process).attempt;
  std::vector<Process*> peers = attempt.members;
  std::erase_if(peers, [&](const Process* peer) { return launchers_.at(peer).attempt != &attempt; });
  return peers;
}

const Process* Referee::coordinator_of(const Process& process) {
  const auto found = process.dialled.find(process.participant->link().connection());
  return found != process.dialled.end() ? found->second->ends[1].process : &process;
}

void Referee::on_decided(Process& process) {
  if (process.store || process.gone()) return;
  Launcher& launcher = launchers_[&process];
  const JobState& job = process.node().job();
  if (!launcher.host_edition && process.node().connected() && !coordinator_of(process)->store) {
    launcher.host_edition = launchers_[coordinator_of(process)].edition;
  }
  if (job.attempts == 0) return;
  if (launcher.launch.empty()) launcher.launch = job.launch;
  require(launcher.launch == job.launch, 3, process, "has gone over to another launch");
  // Without etcd, a new launcher at the endpoint knows nothing of a coordinator that the job has elsewhere,
  // or had. If a node that was cut off from that one reaches it first, it takes the launch to have lost its
  // host.
  if (world_->setup.backend == Backend::kDynamic && job.term == 0 &&
      process.coordinator(world_->now) != nullptr && hidden_within(world_->setup.rules.join_timeout)) {
    const auto moved = [&](const Attempt& each) {
      return each.start.launch == job.launch && each.coordinator != &process;
    };
    const auto led_elsewhere = [&](const Process& other) {
      return !other.store && other.node().job().launch == job.launch && other.node().job().term > 0;
    };
    if (std::ranges::any_of(attempts_, moved) && std::ranges::any_of(world_->processes, led_elsewhere)) {
      launches_[job.launch].forked = true;
    }
  }
}

void Referee::on_action(Process& process, const NodeAction& action, const std::vector<Action>& batch) {
  const bool killed = std::ranges::any_of(batch, [](const Action& each) {
    const auto* own = std::get_if<NodeAction>(&each);
    return own != nullptr && std::holds_alternative<KillWorkers>(*own);
  });
  std::visit(Overloaded{
                 [&](const StartWorkers& order) {
                   launchers_[&process].attempt = nullptr;
                   if (!killed) on_start(process, order.start);
                 },
                 [&](const StopWorkers& order) {
                   if (process.workers.alive() && order.signal != SIGKILL) {
                     check_not_superseded(process, "signals");
                   }
                 },
                 [&](const SuspendWorkers& order) {
                   ++tally_["suspensions"];
                   if (!order.suspend && process.workers.alive()) check_not_superseded(process, "resumes");
                 },
                 [&](const KillWorkers&) { ++tally_["kills"]; },
                 [&](const Say& say) {
                   if (say.text.contains("not all the same")) {
                     launches_[process.node().job().launch].mixed = true;
                   }
                 },
                 [&](const TestLinks&) { ++tally_["link tests"]; },
                 [&](const RecordAttempt& order) { on_record(process, order.attempt); },
                 [&](const ExitLauncher& exit) {
                   const bool left_nobody =
                       process.coordinator(world_->now) != nullptr && !process.node().update().successor;
                   if (left_nobody && launchers_[&process].signalled_at != kNever) note_loss_of_coordinator();
                   on_exit(process, exit.verdict);
                 },
                 [](const auto&) {},
             },
             action);
}

void Referee::on_start(Process& process, const Start& start) {
  Launch& launch = launches_[start.launch];
  const auto same = [&](const Attempt& each) {
    return each.start.launch == start.launch && each.start.attempt == start.attempt &&
           each.start.seconds == start.seconds;
  };
  auto attempt = std::ranges::find_if(attempts_, same);
  if (attempt == attempts_.end()) {
    require(!launch.ending || launch.forked || launch.lost_its_record, 2, process,
            "starts a job that has ended");
    require(start.restarts <= world_->setup.rules.max_restarts, 4, process,
            "starts an attempt past the budget");
    const auto of_launch = [&](const Attempt& each) { return each.start.launch == start.launch; };
    const auto before = std::ranges::find_if(attempts_.rbegin(), attempts_.rend(), of_launch);
    if (before != attempts_.rend() && !launch.forked && !launch.lost_its_record) {
      require(start.attempt > before->start.attempt && start.restarts >= before->start.restarts, 1, process,
              "starts an attempt that does not follow the last");
      require(start.restarts - before->start.restarts <= start.attempt - before->start.attempt, 4, process,
              "has been charged two restarts for one attempt");
      ++tally_[start.restarts > before->start.restarts ? "restarts" : "free restarts"];
      if (coordinator_of(process) != before->coordinator) ++tally_["changes of coordinator"];
    }
    attempt = attempts_.insert(attempts_.end(), {start, world_->now, coordinator_of(process)});
  }
  launchers_[&process].attempt = &*attempt;
  check_members(*attempt, process, start);
  attempt->members.push_back(&process);
  check_not_superseded(process, "starts");

  // Workers whose launcher knew that it could be left behind were out of the way before this.
  for (const Process& other : world_->processes) {
    const Attempt* theirs = other.store ? nullptr : launchers_[&other].attempt;
    if (theirs == nullptr || theirs == &*attempt || theirs->coordinator != attempt->coordinator) continue;
    const bool could_know = other.state == Process::State::kRunning && other.node().update().can_shrink;
    require(!at_work(other) || other.workers.stopping || !could_know || theirs->start.launch != start.launch,
            1, other, "still trains as the next attempt starts");
  }
}

void Referee::check_members(const Attempt& attempt, const Process& process, const Start& start) {
  const Launcher& launcher = launchers_[&process];
  Launch& launch = launches_[attempt.start.launch];
  for (const Process* member : attempt.members) {
    require(member->workers.start.assignment.node_rank != start.assignment.node_rank ||
                launchers_[member].attempt != &attempt,
            1, process, "has another node's ranks");
    if (launchers_[member].edition == launcher.edition) continue;
    require(launch.mixed, 3, process, "runs another command line than " + member->name);
  }
  if (attempt.coordinator->store || attempt.start.attempt > 0 || !launcher.host_edition) return;
  const int host_edition = launchers_[attempt.coordinator].edition;
  require(launcher.edition == host_edition || launcher.host_edition != launcher.edition, 3, process,
          "has outlived its launch and joined a later one");
}

void Referee::check_not_superseded(const Process& process, const std::string& verb_phrase) {
  const Attempt* own = launchers_[&process].attempt;
  if (own == nullptr || launches_[own->start.launch].forked) return;
  if (verb_phrase == "starts" && launches_[own->start.launch].lost_its_record) return;
  for (const Attempt& other : attempts_) {
    require(other.start.launch != own->start.launch || other.start.attempt <= own->start.attempt, 1, process,
            verb_phrase + " workers that have been superseded");
  }
}

void Referee::check_overlaps() {
  for (const Process& process : world_->processes) {
    if (process.store || process.gone()) continue;
    Launcher& launcher = launchers_[&process];
    const double leave_seconds = world_->setup.shutdown_timeout + 15 + 2 * world_->setup.rules.silence + 6;
    if (process.state != Process::State::kRunning && launcher.signalled_at != kNever) {
      launcher.signalled_at = world_->now;
    }
    require(world_->now - launcher.signalled_at < leave_seconds, 5, process, "ignores its signal");

    const auto supersedes = [&](const Process& other) {
      const Attempt* later = other.store ? nullptr : launchers_[&other].attempt;
      if (later == nullptr || later->started <= launcher.attempt->started || !at_work(other)) return false;
      // Whoever launches a job anew has given up on the last, and need not wait while it saves.
      return later->start.launch == launcher.attempt->start.launch ||
             (!process.workers.stopping && !other.workers.stopping);
    };
    const bool overlaps =
        launcher.attempt != nullptr && at_work(process) && std::ranges::any_of(world_->processes, supersedes);
    tally_["overlaps"] += overlaps ? 1 : 0;
    launcher.overlapping_since =
        overlaps && !hidden_within(kContactSeconds) && process.machine != cut_from_etcd
            ? std::min(launcher.overlapping_since, world_->now)
            : kNever;
    require(world_->now - launcher.overlapping_since < kStrangerSeconds, 1, process,
            "runs workers beside a later attempt's, and nothing hides that");
  }
}

void Referee::on_record(const Process& process, const report::Attempt& record) {
  const Attempt* own = launchers_[&process].attempt;
  if (own == nullptr || own->start.attempt != record.attempt || own->failed_at == kNever ||
      !record.end_seconds || launches_[own->start.launch].forked) {
    return;
  }
  ++tally_["first causes"];
  const auto& cause = record.diagnosis.root_cause;
  require(cause && cause->kind == report::Kind::kExitCode, 6, process, "has lost the first cause");
}

void Referee::on_exit(const Process& process, const Verdict& verdict) {
  const World::Setup& setup = world_->setup;
  const JobState& job = process.node().job();
  if (job.attempts == 0) return;
  Launch& launch = launches_[job.launch];
  // Without etcd, only the named successor takes over, and only if it saw its coordinator go.
  const bool hosted = process.port != 0 || !process.joined.empty();
  if (world_->now - last_departure_ < 2 ||
      (hosted && (hidden_within(kContactSeconds) || !process.node().update().successor))) {
    launch.lost_its_heir = true;
  }
  if (!verdict.reason.contains("gave up")) last_departure_ = world_->now;
  if (!process.node().verdict() || launchers_[&process].signalled_at != kNever || launch.forked ||
      launch.lost_its_record) {
    return;
  }
  ++tally_[fmt::format("exits with {}", verdict.exit_code)];

  const bool reaches_etcd = process.machine != cut_from_etcd;
  const bool finds_record =
      setup.backend == Backend::kEtcd ? reaches_etcd && !process.node().unrecorded() : setup.shared_home;
  const bool had_time = !hidden_within(kContactSeconds) && world_->now - launch.ended_at > kContactSeconds;
  if (launch.ending && finds_record && had_time) {
    require(verdict.exit_code == launch.ending->verdict.exit_code, 2, process, "has not learnt the verdict");
  }
  if (launch.ending && world_->now - launch.ended_at > 1) ++tally_["late verdicts"];
  if (launch.ending && launch.ending->verdict.exit_code == kStartFailedExitCode && verdict.reason.empty()) {
    std::vector<const Attempt*> own;
    for (const Attempt& attempt : attempts_) {
      if (attempt.start.launch == job.launch) own.push_back(&attempt);
    }
    const Attempt* before = own.size() > 1 ? own[own.size() - 2] : nullptr;
    const bool joined_healthy_job = before != nullptr && before->coordinator == own.back()->coordinator &&
                                    std::ranges::none_of(before->members, &Process::broken) &&
                                    !std::ranges::all_of(own.back()->members, &Process::broken);
    require(!joined_healthy_job || hidden_within(setup.rules.join_timeout), 4, process,
            "was ended by a broken node that joined");
  }

  if (!verdict.reason.contains("gave up") || hidden_within(setup.rules.join_timeout + kContactSeconds)) {
    return;
  }
  const auto healthy = std::ranges::count_if(world_->processes, [&](const Process& other) {
    return !other.store && !other.gone() && other.node().job().launch == job.launch && !other.broken &&
           other.machine != cut_from_etcd && launchers_[&other].signalled_at == kNever;
  });
  const bool needs_host = setup.backend == Backend::kStatic || setup.has_store ||
                          (setup.backend == Backend::kDynamic && launch.lost_its_heir);
  require(healthy < setup.rules.min_nodes || needs_host || !reaches_etcd || launch.ending, 4, process,
          "gives up with enough healthy nodes");
}

void Referee::check_end() {
  for (const Process& process : world_->processes) {
    require(process.store || process.gone(), 5, process, "never ends");
  }
}

}  // namespace dtrain::rendezvous
