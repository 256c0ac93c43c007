#include "worker_group.hpp"

#include <csignal>
#include <ranges>

#include "dtrain/launcher/os/log.hpp"
#include "environment.hpp"
#include "probe.hpp"

namespace dtrain::agent {
namespace {

using rendezvous::WorkerPhase;

/// How long a worker's thread has to answer, before it is taken to be locked out by the GIL.
constexpr double kAnswerSeconds = 0.5;
constexpr double kStackSignalSeconds = 0.15;
/// Helpers such as multiprocessing's resource tracker end just after their worker, and are not leftovers.
constexpr double kLeftoverSeconds = 0.25;

bool uses_probe(const options::Settings& settings) {
  return settings.probe && settings.program.kind != options::Program::Kind::kEngine;
}

bool all_gone(const std::unique_ptr<Worker>& worker) {
  return worker->keeper() == nullptr || worker->keeper()->all_gone();
}

}  // namespace

WorkerGroup::WorkerGroup(boost::asio::io_context& io, const options::Settings& settings, LogLayout& layout,
                         Handlers handlers)
    : io_(io),
      settings_(settings),
      layout_(layout),
      handlers_(std::move(handlers)),
      state_(io),
      environment_(node_environment(settings, uses_probe(settings) ? install_probe() : std::nullopt,
                                    layout.run_folder())),
      spares_(io, settings, layout),
      sample_timer_(io),
      leftover_timer_(io) {
  environment_[state::kAddressVariable] = state_.address();
  if (health::has_nvml()) watch_gpus();
}

void WorkerGroup::watch_gpus() {
  const auto local_rank_of = [this](pid_t pid) -> std::optional<int> {
    const auto found = std::ranges::find(workers_, pid, &Worker::pid);
    return found != workers_.end() ? std::optional(found - workers_.begin()) : std::nullopt;
  };
  const auto on_faults = [this] {
    if (phase() != WorkerPhase::kRunning || assignment_.workers == 0) return;
    hardware_faults_ = gpus_->state().faults();
    const auto has_finished = [this](int local) {
      return !awaiting_folders_ && std::cmp_less(local, workers_.size()) && workers_[local]->succeeded();
    };
    std::erase_if(hardware_faults_, [&](const report::HardwareFault& fault) {
      return !fault.local_ranks.empty() && std::ranges::all_of(fault.local_ranks, has_finished);
    });
    schedule_update();
  };
  gpus_.emplace(io_,
                settings_.slots | std::views::transform(&options::Slot::gpu) | std::ranges::to<std::vector>(),
                settings_.environment, health::GpuMonitor::Handlers{local_rank_of, on_faults});
}

void WorkerGroup::start(const rendezvous::Rules& rules, const rendezvous::Start& start,
                        const job::Route& route) {
  shutdown_.reset();
  assignment_ = start.assignment;
  store_port_ = route.store.port;
  start_error_.clear();
  awaiting_folders_ = true;
  suspended_ = false;
  hardware_faults_.clear();
  if (gpus_) gpus_->state().begin_attempt();
  state_.begin({.launch = start.launch,
                .attempt = start.attempt,
                .node = assignment_.node_rank,
                .nodes = start.nodes,
                .first_rank = assignment_.first_rank,
                .workers = settings_.workers(),
                .world_size = start.world_size,
                .store = route.store,
                .own_host = route.own_host});
  layout_.begin(start, [this, rules, start, route] {
    if (!std::exchange(awaiting_folders_, false)) return;
    const auto variables = [&](const rendezvous::Start& of) {
      std::vector<os::Environment> all;
      all.reserve(settings_.slots.size());
      for (int local = 0; local < settings_.workers(); ++local) {
        all.push_back(
            attempt_variables(settings_, rules, of, route, local, layout_.error_file(local, of.attempt)));
      }
      return all;
    };
    rendezvous::Start restart = start;
    ++restart.attempt;
    ++restart.restarts;
    const bool may_restart = start.restarts < rules.max_restarts || rules.min_nodes < rules.max_nodes;
    try {
      spawn(variables(start), may_restart ? variables(restart) : std::vector<os::Environment>());
      if (suspended_) suspend(true);
    } catch (const Error& error) {
      start_error_ = error.what();
      workers_.clear();
    }
    schedule_update();
  });
  host_.emplace();
}

void WorkerGroup::spawn(const std::vector<os::Environment>& variables, std::vector<os::Environment> next) {
  workers_.resize(settings_.slots.size());
  for (auto& worker : workers_) {
    if (worker && !worker->halted()) worker.reset();
  }
  const bool warm = spares_.fill(workers_);

  std::vector<Worker::Order> orders;
  for (int local = 0; local < settings_.workers(); ++local) {
    if (workers_[local]) continue;
    orders.push_back({local, variables[local]});
    orders.back().environment.insert(environment_.begin(), environment_.end());
  }
  for (auto& fresh : Worker::spawn(io_, settings_, layout_, std::move(orders))) {
    *std::ranges::find_if(workers_, std::logical_not()) = std::move(fresh);
  }
  for (int local = 0; local < settings_.workers(); ++local) {
    const auto on_message = [this, local](const channel::Up& message, pid_t sender) {
      if (!stopping()) spares_.on_message(*workers_[local], local, sender, message);
      if (std::holds_alternative<channel::WorkerSample>(message)) schedule_update();
      handlers_.on_message(*workers_[local], message);
    };
    workers_[local]->watch({[this] { schedule_update(); }, on_message});
    workers_[local]->assign(
        {.rank = assignment_.first_rank + local, .local_rank = local, .gpu = settings_.slots[local].gpu},
        layout_, variables[local]);
  }
  for (os::Environment& each : next) each.insert(environment_.begin(), environment_.end());
  spares_.on_attempt(std::move(next), warm);
}

void WorkerGroup::stop(const Shutdown::Request& request) {
  // Until the folders are made, the workers are the last attempt's, and say nothing of this one.
  if (std::exchange(awaiting_folders_, false)) workers_.clear();
  spares_.pause();
  if (!shutdown_) {
    shutdown_.emplace(io_, workers_, settings_.shutdown_timeout, [this] {
      for (const auto& worker : workers_) {
        if (!worker->halted()) worker->finish_output();
      }
      schedule_update();
    });
  }
  shutdown_->begin(request);
  if (suspended_) suspend(false);
}

void WorkerGroup::kill() {
  stop({.signal = SIGKILL});
  shutdown_->kill();
}

void WorkerGroup::suspend(bool suspended) {
  suspended_ = suspended;
  for (const auto& worker : workers_) worker->signal(suspended ? SIGSTOP : SIGCONT);
}

void WorkerGroup::pass_signal(int signal) {
  if (signal == SIGCONT && suspended_) return;
  for (const auto& worker : workers_) {
    signal == SIGSTOP || signal == SIGCONT ? worker->signal(signal) : worker->pass_signal(signal);
  }
}

void WorkerGroup::match_window_size() { std::ranges::for_each(workers_, &Worker::match_window_size); }

void WorkerGroup::request_profiles(const channel::ProfileRequest& request) {
  for (const auto& worker : workers_) {
    if (worker->answers()) worker->send(request);
  }
}

bool WorkerGroup::any_failed() const {
  return !start_error_.empty() || std::ranges::any_of(workers_, &Worker::failed) ||
         std::ranges::any_of(hardware_faults_, &report::HardwareFault::fatal);
}

uint64_t WorkerGroup::output_bytes() const {
  return std::ranges::fold_left(workers_ | std::views::transform(&Worker::output_bytes), uint64_t{0},
                                std::plus());
}

uint64_t WorkerGroup::written_bytes() const {
  uint64_t total = 0;
  for (const auto& worker : workers_) {
    total += worker->running() ? os::bytes_written(worker->program_pid()) : 0;
  }
  return total;
}

WorkerPhase WorkerGroup::phase() const {
  if (shutdown_) return shutdown_->done() ? WorkerPhase::kStopped : WorkerPhase::kRunning;
  const bool succeeded =
      !awaiting_folders_ && !any_failed() && std::ranges::none_of(workers_, &Worker::running);
  return succeeded ? WorkerPhase::kSucceeded : WorkerPhase::kRunning;
}

report::NodeEvidence WorkerGroup::evidence(bool in_full) {
  report::NodeEvidence node = assignment_.blank_evidence();
  node.store_port = store_port_;
  node.interpreter = settings_.program.interpreter;
  for (report::RankEvidence& rank : node.ranks) {
    if (!workers_.empty() && !awaiting_folders_) {
      rank = workers_[rank.local_rank]->evidence(in_full);
    } else {
      rank.start_error = start_error_;
      if (stopping() && start_error_.empty()) rank.stop_time = 0;
    }
  }
  node.hardware_faults = hardware_faults_;
  if (gpus_) node.gpus = gpus_->state().figures();
  if (in_full && host_) host_->add_to(node);
  node.oom_kills -= std::min(node.oom_kills, spares_.oom_victims());
  return node;
}

void WorkerGroup::schedule_update() {
  if (std::exchange(update_scheduled_, true)) return;
  os::post(io_, [this] {
    if (shutdown_) shutdown_->update();
    update_scheduled_ = false;
    if (!samplings_.empty() && std::ranges::none_of(workers_, &Worker::awaits_sample)) finish_sampling();
    if (!on_gone_) return handlers_.on_change();
    const bool cleared = shutdown_ ? shutdown_->done() : std::ranges::all_of(workers_, all_gone);
    if (cleared && std::ranges::all_of(dismissed_, all_gone)) {
      release_leftovers();
    } else if (cleared && !leftover_timer_.pending()) {
      leftover_timer_.set(kLeftoverSeconds, [this] { release_leftovers(); });
    }
  });
}

void WorkerGroup::sample(bool keep, std::function<void()> on_sampled) {
  samplings_.push_back({keep, std::move(on_sampled)});
  if (samplings_.size() == 1) begin_sampling();
}

void WorkerGroup::begin_sampling() {
  std::ranges::for_each(workers_, &Worker::request_sample);
  sample_timer_.set(kAnswerSeconds, [this] {
    const bool signalled = std::ranges::count_if(workers_, &Worker::signal_for_stack) > 0;
    sample_timer_.set(signalled ? kStackSignalSeconds : 0, [this] { finish_sampling(); });
  });
  schedule_update();
}

void WorkerGroup::finish_sampling() {
  sample_timer_.cancel();
  const Sampling sampling = std::move(samplings_.front());
  samplings_.pop_front();
  for (const auto& worker : workers_) worker->finish_sample(sampling.keep);
  sampling.on_sampled();
  if (!sampling.keep) std::ranges::for_each(workers_, &Worker::drop_sample);
  if (!samplings_.empty()) begin_sampling();
}

void WorkerGroup::dismiss(bool succeeded, std::function<void()> on_gone) {
  on_gone_ = [this, on_gone = std::move(on_gone)] { state_.finish(on_gone); };
  samplings_.clear();
  sample_timer_.cancel();
  if (succeeded && !stopping()) {
    if (suspended_) suspend(false);  // Or what the workers left running would stay suspended for good.
    leftover_timer_.set(kLeftoverSeconds, [this] { release_leftovers(); });
  } else if (phase() != WorkerPhase::kStopped || std::ranges::any_of(workers_, &Worker::halted)) {
    stop({.signal = SIGTERM});
  }
  for (auto& spare : spares_.take_all()) {
    spare->watch({.on_change = [this] { schedule_update(); }});
    spare->keeper()->kill_all();
    dismissed_.push_back(std::move(spare));
  }
  schedule_update();
}

void WorkerGroup::release_leftovers() {
  leftover_timer_.cancel();
  for (const auto& worker : workers_) {
    if (!stopping() && !all_gone(worker)) {
      for (const os::Process& process : worker->keeper()->remaining()) {
        log::info("{} is still running, and is left alone", os::describe(process));
      }
      worker->keeper()->release();
    }
    // With nobody reading, a leftover's next write would kill it.
    for (UniqueFd& stream : worker->finish_output()) {
      if (!stopping()) layout_.keep_late_output(std::move(stream));
    }
  }
  std::exchange(on_gone_, [] {})();
}

}  // namespace dtrain::agent
