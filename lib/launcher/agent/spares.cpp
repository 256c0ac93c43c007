#include "spares.hpp"

#include <algorithm>
#include <csignal>
#include <ranges>

#include "dtrain/common/files.hpp"
#include "dtrain/launcher/os/log.hpp"

namespace dtrain::agent {
namespace {

using Kind = options::Program::Kind;

/// Spares load only once the workers are under way, so as not to slow their start. They cannot be given a
/// lower priority instead, since an ordinary user could not raise it again.
constexpr double kAfterStepSeconds = 0.2;
/// Without a step, a start is taken to be over when it has imported nothing for this long.
constexpr double kQuietSeconds = 3;
/// The same during an import, and for a script that has been seen to take steps.
constexpr double kLongestStartSeconds = 60;
/// Imports that take less are not worth loading spares anew, nor a message.
constexpr double kNotableSeconds = 0.1;

/// That of a Python spare, and the least that the engine's is taken to need.
constexpr uint64_t kBytesPerSpare = uint64_t{400} << 20;
/// Memory is looked at again before a job that takes it at this rate could have used up the reserve.
constexpr double kFastestBytesPerSecond = 4e9;
constexpr double kShortestWatchSeconds = 0.02;
constexpr double kLongestWatchSeconds = 5;

}  // namespace

Spares::Spares(boost::asio::io_context& io, const options::Settings& settings, LogLayout& layout)
    : io_(io),
      settings_(settings),
      layout_(layout),
      for_engine_(settings.program.kind == Kind::kEngine),
      import_traces_(settings.slots.size()),
      timer_(io),
      memory_timer_(io) {
  // The engine's one spare must fit any slot.
  const bool slots_differ = settings.virtual_local_rank || !settings.slots.front().cpus.empty() ||
                            !settings.output.redirects.by_local_rank.empty() ||
                            !settings.output.tee.by_local_rank.empty();
  enabled_ = settings.warm_spares && settings.may_restart() &&
             (for_engine_ ? !slots_differ : settings.program.kind != Kind::kRunPath);
  if (enabled_) oom_kills_at_start_ = resources_.emplace().oom_kills();
}

void Spares::on_attempt(std::vector<os::Environment> next, bool warm) {
  environments_ = std::move(next);
  oom_victims_ = 0;
  if (environments_.empty()) return waiting_.clear();
  for (ImportTrace& import_trace : import_traces_) {
    if (!warm) import_trace = {};
    import_trace.begin_warm_attempt();
  }
  if (warm) schedule_load();
}

void Spares::on_message(const Worker& worker, int local_rank, pid_t sender, const channel::Up& message) {
  if (const auto* cold = std::get_if<channel::ColdStart>(&message)) {
    import_traces_[local_rank] = {};
    say_once("this start is cold: " + cold->reason);
  }
  if (!enabled_ || environments_.empty()) return;
  if (!for_engine_) {
    ImportTrace& import_trace = import_traces_[local_rank];
    if (const auto* reached = std::get_if<channel::SpareLimit>(&message)) limit(import_trace, *reached);
    if (!import_trace.add(sender, message)) return;
    takes_steps_ = takes_steps_ || import_trace.stepped();
    return schedule_load();
  }
  const bool stepped = std::holds_alternative<channel::Progress>(message);
  if (stepped && waiting_.empty() && !timer_.pending() && last_said_.empty()) {
    engine_worker_ = worker.pid();
    load_after(kAfterStepSeconds);
  }
}

void Spares::limit(ImportTrace& import_trace, const channel::SpareLimit& limit) {
  import_trace.cut(limit.steps);
  if (import_trace.program().seconds == 0) {
    say_once("restarts will be cold: " + limit.obstacle);
    if (!waiting_.empty()) timer_.set(0, [this] { waiting_.clear(); });
  } else if (limit.seconds >= kNotableSeconds && &import_trace == &import_traces_.front()) {
    say_once(fmt::format("restarts will take {:.1f} s longer: {}", limit.seconds, limit.obstacle));
  }
}

/// Those of the slot that has the least.
double Spares::recorded_seconds() const {
  const auto seconds = [](const ImportTrace& import_trace) { return import_trace.program().seconds; };
  return std::ranges::min(import_traces_ | std::views::transform(seconds));
}

void Spares::schedule_load() {
  const bool is_starting = takes_steps_ || std::ranges::any_of(import_traces_, &ImportTrace::is_importing);
  const double quiet = is_starting ? kLongestStartSeconds : kQuietSeconds;
  load_after(std::ranges::all_of(import_traces_, &ImportTrace::stepped) ? kAfterStepSeconds : quiet);
}

void Spares::load_after(double seconds) {
  timer_.set(seconds, [this] { load(); });
}

bool Spares::has_wrapper() const {
  return settings_.program.kind == Kind::kExecutable ||
         (!for_engine_ && read_file(settings_.program.executable, 2) == "#!");
}

std::string Spares::obstacle() const {
  const uint64_t wanted = size_bytes() + reserve_bytes();
  const uint64_t available = resources_->memory_available_bytes();
  return available >= wanted ? ""
                             : fmt::format("spares want {} MiB of free memory, and there are {}",
                                           wanted >> 20, available >> 20);
}

/// The engine's spare loads the model and the data, and takes a step, as a worker does.
uint64_t Spares::size_bytes() const {
  return for_engine_ ? std::max(kBytesPerSpare, os::own_memory_bytes(engine_worker_))
                     : kBytesPerSpare * import_traces_.size();
}

/// What must stay free beside the spares, for the job to grow in.
uint64_t Spares::reserve_bytes() const {
  return std::max(size_bytes(), resources_->memory_limit_bytes() / 20);
}

void Spares::watch_memory() {
  if (waiting_.empty()) return;
  const auto slack =
      static_cast<double>(resources_->memory_available_bytes()) - static_cast<double>(reserve_bytes());
  if (slack < 0) return release_memory("the job needs the spares' memory");
  memory_timer_.set(std::clamp(slack / kFastestBytesPerSecond, kShortestWatchSeconds, kLongestWatchSeconds),
                    [this] { watch_memory(); });
}

void Spares::on_spare_change(const Worker& spare) {
  if (spare.ending_signal() != SIGKILL || !ended_.insert(&spare).second) return;
  if (resources_->oom_kills() == oom_kills_at_start_) return;
  ++oom_victims_;
  memory_timer_.set(0, [this] { release_memory("the OOM killer has taken a spare"); });
}

void Spares::release_memory(const std::string& why) {
  take_all();
  say_once("restarts will be cold from now on: " + why);
}

void Spares::load() {
  if (!enabled_) return;
  if (resources_->oom_kills() > oom_kills_at_start_) return release_memory("memory has run out once");
  if (!for_engine_) {
    const double seconds = recorded_seconds();
    if (seconds == 0 || (!waiting_.empty() && seconds < loaded_seconds_ + kNotableSeconds)) return;
    loaded_seconds_ = seconds;
  }
  waiting_.clear();
  ended_.clear();
  if (const std::string why = obstacle(); !why.empty()) return say_once("restarts will be cold: " + why);

  const bool wrapped = has_wrapper();
  std::vector<Worker::Order> orders;
  for (int slot = 0; slot < (for_engine_ ? 1 : settings_.workers()); ++slot) {
    Worker::Order& order = orders.emplace_back(Worker::Order{slot, environments_[slot]});
    order.environment[channel::kSpareVariable] = "1";
    const ImportTrace::Program& program = import_traces_[slot].program();
    if (wrapped) {
      order.waiter = program.interpreter.path;
      order.preload.program = program.interpreter.description;
    }
    for (const channel::Imported& imported : program.imports) {
      order.preload.steps.push_back(imported.step);
    }
  }
  try {
    waiting_ = Worker::spawn(io_, settings_, layout_, std::move(orders));
  } catch (const Error& error) {
    say_once(fmt::format("restarts will be cold: {}", error.what()));
  }
  for (size_t slot = 0; slot < waiting_.size(); ++slot) {
    const auto on_message = [this, slot](const channel::Up& message, pid_t) {
      if (const auto* reached = std::get_if<channel::SpareLimit>(&message)) {
        limit(import_traces_[slot], *reached);
      }
      if (!std::holds_alternative<channel::SpareReady>(message)) return;
      if (std::ranges::all_of(waiting_, &Worker::is_ready_spare)) log::debug("the spares are ready");
    };
    Worker& spare = *waiting_[slot];
    spare.watch({.on_change = [this, &spare] { on_spare_change(spare); }, .on_message = on_message});
  }
  watch_memory();
}

bool Spares::fill(Workers& slots) {
  timer_.cancel();
  const auto empty = std::ranges::find_if(slots, std::logical_not());
  if (!std::ranges::all_of(waiting_, &Worker::running)) waiting_.clear();
  if (waiting_.empty() || empty == slots.end()) return false;
  Workers spares = std::exchange(waiting_, {});
  if (for_engine_) {
    *empty = std::move(spares.front());
    return false;
  }
  // A worker within dtrain.fit() keeps its slot.
  for (auto&& [slot, spare] : std::views::zip(slots, spares)) {
    if (slot) {
      spare->signal(SIGKILL);
    } else {
      slot = std::move(spare);
    }
  }
  return true;
}

Workers Spares::take_all() {
  enabled_ = false;
  timer_.cancel();
  return std::exchange(waiting_, {});
}

void Spares::say_once(const std::string& text) {
  if (std::exchange(last_said_, text) != text) log::info("{}", text);
}

}  // namespace dtrain::agent
