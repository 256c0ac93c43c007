#include "shutdown.hpp"

#include <algorithm>
#include <array>
#include <csignal>

#include "dtrain/common/clock.hpp"
#include "dtrain/common/phrases.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/report/rendering/text.hpp"

namespace dtrain::agent {
namespace {

constexpr double kGroupCheckSeconds = 0.1;
constexpr double kSweepSeconds = 0.3;
/// Releasing a GPU or much memory takes a killed process a while.
constexpr double kKillSeconds = 10;
constexpr double kWriterCheckSeconds = 0.05;
/// A checkpoint of several files has such gaps between them.
constexpr double kWriteGapSeconds = 0.5;
constexpr double kStuckSeconds = 3;

bool is_checkpoint(const std::string& path) {
  constexpr std::array kEndings{".pt",     ".pth", ".bin", ".ckpt", ".safetensors",
                                ".distcp", ".pkl", ".npz", ".tar"};
  const std::string name = to_lower(path);
  const std::string_view folder = std::string_view(name).substr(0, name.rfind('/'));
  return folder.substr(folder.rfind('/') + 1).starts_with("checkpoint-") ||
         std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); });
}

bool writes_checkpoint(const Worker& worker) {
  return worker.running() &&
         std::ranges::any_of(os::files_being_written(worker.program_pid()), is_checkpoint);
}

}  // namespace

Shutdown::Shutdown(boost::asio::io_context& io, const Workers& workers, double timeout,
                   std::function<void()> on_done)
    : workers_(workers),
      timeout_(timeout),
      on_done_(std::move(on_done)),
      timer_(io),
      group_timer_(io),
      writer_timer_(io),
      stuck_timer_(io) {}

void Shutdown::begin(const Request& request) {
  if (phase_ == Phase::kKilling) return;
  if (signalled_.empty()) signal_ = request.signal;
  for (const auto& worker : workers_) {
    if (!worker->running() || signalled_.contains(worker.get())) continue;
    const bool culprit = request.culprits.contains(worker->rank());
    if (culprit && (worker->is_engine() || worker->regroups()) && !worker->has_raised()) {
      worker->kill();  // It is stuck, and the engine heeds a signal only between steps.
    } else if (request.halt && worker->regroups() && (!culprit || worker->has_raised())) {
      worker->halt();
    } else if (!culprit || !worker->has_raised() || worker->regroups()) {
      if (request.rank_failed && !culprit && !timer_.pending() && writes_checkpoint(*worker)) {
        log::info("rank {} is writing a checkpoint, and may finish it", worker->rank());
        writers_[worker.get()] = monotonic_seconds();
      } else {
        send_signal(*worker, request);
      }
    }
    if (worker->is_held_up() || (request.stuck && signalled_.contains(worker.get()))) {
      stuck_[worker.get()] = os::bytes_written(worker->program_pid());
    }
  }
  check_writers(request);
  if (!stuck_.empty()) stuck_timer_.set(kStuckSeconds, [this] { check_stuck(); });
  if (std::exchange(phase_, Phase::kAsking) != Phase::kAsking || !timer_.pending()) {
    timer_.set(timeout_, [this] {
      std::vector<int> late;
      for (const auto& worker : workers_) {
        if (!worker->group_gone() && !worker->halted()) late.push_back(worker->rank());
      }
      if (!late.empty()) {
        log::warning("killing {}, still there after {} (--shutdown-timeout)", report::name_ranks(late),
                     duration_text(timeout_));
      }
      kill();
    });
  }
  update();
}

void Shutdown::send_signal(Worker& worker, const Request& request) {
  worker.stop(request.signal);
  if (request.rank_failed) worker.abandon();
  signalled_.insert(&worker);
}

void Shutdown::check_writers(const Request& request) {
  if (phase_ != Phase::kAsking) return;
  std::erase_if(writers_,
                [&](auto& entry) { return !entry.first->running() || signalled_.contains(entry.first); });
  for (auto& [worker, last_seen] : writers_) {
    if (writes_checkpoint(*worker)) last_seen = monotonic_seconds();
    if (monotonic_seconds() - last_seen > kWriteGapSeconds) send_signal(*worker, request);
  }
  if (!writers_.empty()) writer_timer_.set(kWriterCheckSeconds, [this, request] { check_writers(request); });
}

void Shutdown::check_stuck() {
  if (phase_ != Phase::kAsking) return;
  std::vector<int> killed;
  for (auto& [worker, before] : stuck_) {
    const uint64_t written = os::bytes_written(worker->program_pid());
    if (!worker->running() || written > std::exchange(before, written) + kSavingBytes) continue;
    killed.push_back(worker->rank());
    worker->kill();
  }
  if (!killed.empty()) log::info("killing {}, stuck and writing nothing", report::name_ranks(killed));
  std::erase_if(stuck_,
                [&](const auto& entry) { return std::ranges::contains(killed, entry.first->rank()); });
  if (!stuck_.empty()) stuck_timer_.set(kStuckSeconds, [this] { check_stuck(); });
}

void Shutdown::update() {
  // A wrapper may die of the signal at once, while the program under it is still saving.
  const auto awaited = [this](const auto& worker) {
    return signalled_.contains(worker.get()) ? !worker->group_gone() : worker->running() && !worker->halted();
  };
  if (phase_ == Phase::kDone) return;
  if (std::ranges::any_of(workers_, awaited)) {
    if (!group_timer_.pending()) group_timer_.set(kGroupCheckSeconds, [this] { check_groups(); });
    return;
  }
  if (keepers_to_clear().empty() && std::ranges::none_of(workers_, &Worker::evidence_pending)) {
    phase_ = Phase::kDone;
    timer_.cancel();
    on_done_();
  } else if (phase_ == Phase::kAsking) {
    phase_ = Phase::kSweeping;
    // Usually nothing is left, and the keeper's word of that is on its way. Spare it the search.
    timer_.set(0.002, [this] { sweep(); });
  }
}

/// What ignores the signal will never act on it, as a shell's background jobs never do on SIGINT.
void Shutdown::check_groups() {
  const auto outlived = [](const Worker* worker) { return !worker->running() && !worker->group_gone(); };
  if (phase_ != Phase::kAsking || std::ranges::none_of(signalled_, outlived)) return;
  std::set<pid_t> heeding;
  for (const os::Process& process : os::all_processes()) {
    if (process.state != 'Z' && !process.ignores(signal_)) {
      heeding.insert(process.group);
    }
  }
  std::erase_if(signalled_,
                [&](const Worker* worker) { return outlived(worker) && !heeding.contains(worker->pid()); });
  update();
}

void Shutdown::sweep() {
  for (const auto& worker : workers_) {
    if (!worker->halted()) worker->signal(SIGTERM);
  }
  for (os::Keeper* keeper : keepers_to_clear()) keeper->signal_strays(SIGTERM);
  timer_.set(std::min(timeout_, kSweepSeconds), [this] { kill(); });
}

void Shutdown::kill() {
  if (phase_ >= Phase::kKilling) return;
  phase_ = Phase::kKilling;
  for (const auto& worker : workers_) {
    if (!worker->halted()) worker->kill();
  }
  for (os::Keeper* keeper : keepers_to_clear()) keeper->kill_all();
  timer_.set(kKillSeconds, [this] { give_up(); });
}

void Shutdown::give_up() {
  for (const os::Keeper* keeper : keepers_to_clear()) {
    for (const os::Process& process : keeper->remaining()) {
      log::warning("cannot kill {}: {}. It may still hold memory or a GPU.", os::describe(process),
                   process.state == 'D' ? "it is stuck in the kernel, on a driver or a file system"
                                        : "SIGKILL has no effect");
    }
  }
  phase_ = Phase::kDone;
  on_done_();
}

std::set<os::Keeper*> Shutdown::keepers_to_clear() const {
  std::set<os::Keeper*> keepers;
  for (const auto& worker : workers_) {
    if (worker->keeper() != nullptr && !worker->keeper()->all_gone()) keepers.insert(worker->keeper());
  }
  for (const auto& worker : workers_) {
    if (worker->halted()) keepers.erase(worker->keeper());
  }
  return keepers;
}

}  // namespace dtrain::agent
