#include "dtrain/launcher/agent/spares.hpp"

#include <algorithm>
#include <csignal>

#include <fmt/ranges.h>

#include "dtrain/common/files.hpp"
#include "dtrain/launcher/os/log.hpp"

namespace dtrain::agent {
namespace {

using Kind = options::Program::Kind;

/// Spares load only once the workers are under way, so as not to slow their start. They cannot be given a
/// lower priority instead, since an ordinary user could not raise it again.
constexpr double kAfterLastImportSeconds = 0.5;
/// How long after importing torch a script may still come to import torch._dynamo before spares load.
constexpr double kAfterTorchSeconds = 3;
constexpr double kAfterEngineStepSeconds = 0.2;

/// That of a Python spare, and the least that the engine's is taken to need.
constexpr uint64_t kBytesPerSpare = uint64_t{300} << 20;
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
      lessons_(settings.slots.size()),
      timer_(io),
      memory_timer_(io) {
  // The engine's one spare must fit any slot.
  const bool slots_differ = settings.virtual_local_rank || !settings.slots.front().cpus.empty() ||
                            !settings.output.redirects.by_local_rank.empty() ||
                            !settings.output.tee.by_local_rank.empty();
  enabled_ = settings.warm_spares && settings.may_restart() &&
             (for_engine_ ? !slots_differ : settings.program.kind <= Kind::kModule);
  if (enabled_) oom_kills_at_start_ = resources_.emplace().oom_kills();
}

void Spares::on_attempt(std::vector<os::Environment> environments, bool warm) {
  environments_ = std::move(environments);
  oom_victims_ = 0;
  if (environments_.empty()) return waiting_.clear();
  if (warm) return load_after(kAfterLastImportSeconds);
  lessons_.assign(lessons_.size(), {});
}

void Spares::on_message(const Worker& worker, int local_rank, const channel::Up& message) {
  if (!enabled_ || environments_.empty()) return;
  if (const auto* imported = std::get_if<channel::Imported>(&message)) learn(local_rank, *imported);
  const bool stepped = for_engine_ && std::holds_alternative<channel::Progress>(message);
  if (stepped && waiting_.empty() && !timer_.pending() && last_said_.empty()) {
    engine_worker_ = worker.pid();
    load_after(kAfterEngineStepSeconds);
  }
}

void Spares::learn(int local_rank, const channel::Imported& imported) {
  Lesson& lesson = lessons_[local_rank];
  if (imported.script_stamp.empty() && !lesson.modules.empty()) {  // A spare found that it had to start over.
    lesson = {};
    timer_.cancel();
    return say_once(fmt::format("this start is cold: the script {}", imported.obstacle));
  }
  if (lesson.complete) return;
  const bool has_torch = imported.module == "torch._dynamo";
  lesson.complete = has_torch || !imported.obstacle.empty();
  if (imported.obstacle.empty()) {
    lesson.modules.push_back(imported.module);
    lesson.script_stamp = imported.script_stamp;
  } else {
    if (!has_torch) lesson.modules.clear();
    say_once(fmt::format("restarts will be {}: the script {} before it imports {}",
                         has_torch ? "slower" : "cold", imported.obstacle, imported.module));
  }
  load_after(std::ranges::all_of(lessons_, &Lesson::complete) ? kAfterLastImportSeconds : kAfterTorchSeconds);
}

void Spares::load_after(double seconds) {
  timer_.set(seconds, [this] { load(); });
}

std::string Spares::obstacle() const {
  if (!for_engine_ && read_file(settings_.program.executable, 2) == "#!") {
    return fmt::format("{} is a script, which a spare would run early", settings_.program.executable);
  }
  const uint64_t wanted = size_bytes() + reserve_bytes();
  const uint64_t available = resources_->memory_available_bytes();
  return available >= wanted ? ""
                             : fmt::format("spares want {} MiB of free memory, and there are {}",
                                           wanted >> 20, available >> 20);
}

/// The engine's spare loads the model and the data, and takes a step, as a worker does.
uint64_t Spares::size_bytes() const {
  return for_engine_ ? std::max(kBytesPerSpare, os::own_memory_bytes(engine_worker_))
                     : kBytesPerSpare * lessons_.size();
}

/// What must stay free beside the spares, for the job to grow in.
uint64_t Spares::reserve_bytes() const {
  return std::max(size_bytes(), resources_->memory_limit_bytes() / 20);
}

void Spares::watch_memory() {
  if (waiting_.empty()) return;
  const auto slack =
      static_cast<double>(resources_->memory_available_bytes()) - static_cast<double>(reserve_bytes());
  if (slack < 0) return give_way("the job needs the spares' memory");
  memory_timer_.set(std::clamp(slack / kFastestBytesPerSecond, kShortestWatchSeconds, kLongestWatchSeconds),
                    [this] { watch_memory(); });
}

void Spares::on_spare_change(const Worker& spare) {
  if (spare.ending_signal() != SIGKILL || !ended_.insert(&spare).second) return;
  if (resources_->oom_kills() == oom_kills_at_start_) return;
  ++oom_victims_;
  memory_timer_.set(0, [this] { give_way("the OOM killer has taken a spare"); });
}

void Spares::give_way(const std::string& why) {
  surrender();
  say_once("restarts will be cold from now on: " + why);
}

void Spares::load() {
  if (!enabled_) return;
  if (resources_->oom_kills() > oom_kills_at_start_) return give_way("memory has run out once");
  const auto knows_torch = [](const Lesson& lesson) {
    return std::ranges::find(lesson.modules, "torch") != lesson.modules.end();
  };
  if (!for_engine_ && !std::ranges::all_of(lessons_, knows_torch)) return;
  waiting_.clear();
  ended_.clear();
  if (const std::string why = obstacle(); !why.empty()) return say_once("restarts will be cold: " + why);

  std::vector<Worker::Order> orders;
  for (int slot = 0; slot < (for_engine_ ? 1 : settings_.workers()); ++slot) {
    os::Environment environment = environments_[slot];
    environment[channel::kSpareVariable] = "1";
    const Lesson& lesson = lessons_[slot];
    if (!for_engine_) {
      environment[channel::kPreloadVariable] =
          fmt::format("{}\n{}", fmt::join(lesson.modules, ","), lesson.script_stamp);
    }
    orders.push_back({slot, std::move(environment)});
  }
  try {
    waiting_ = Worker::spawn(io_, settings_, layout_, std::move(orders));
  } catch (const Error& error) {
    say_once(fmt::format("restarts will be cold: {}", error.what()));
  }
  const auto on_message = [this](const channel::Up& message) {
    if (!std::holds_alternative<channel::SpareReady>(message)) return;
    if (std::ranges::all_of(waiting_, &Worker::is_ready_spare)) log::debug("the spares are ready");
  };
  for (const auto& spare : waiting_) {
    spare->watch({.on_change = [this, &each = *spare] { on_spare_change(each); }, .on_message = on_message});
  }
  watch_memory();
}

bool Spares::fill(Workers& slots) {
  timer_.cancel();
  const auto empty = std::ranges::find_if(slots, std::logical_not());
  if (!std::ranges::all_of(waiting_, &Worker::running)) waiting_.clear();
  if (waiting_.empty() || empty == slots.end()) return false;
  std::ranges::move(std::exchange(waiting_, {}), empty);
  return !for_engine_;
}

Workers Spares::surrender() {
  enabled_ = false;
  timer_.cancel();
  return std::exchange(waiting_, {});
}

void Spares::say_once(const std::string& text) {
  if (std::exchange(last_said_, text) != text) log::info("{}", text);
}

}  // namespace dtrain::agent
