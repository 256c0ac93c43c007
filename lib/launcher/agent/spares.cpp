#include "dtrain/launcher/agent/spares.hpp"

#include <algorithm>

#include <fmt/ranges.h>

#include "dtrain/common/files.hpp"
#include "dtrain/launcher/os/log.hpp"
#include "dtrain/launcher/os/resources.hpp"

namespace dtrain::agent {
namespace {

using Kind = options::Program::Kind;

/// Spares load only once the workers are under way, so as not to slow their start. They cannot be given a
/// lower priority instead, since an ordinary user could not raise it again.
constexpr double kAfterLastImportSeconds = 0.5;
/// How long after importing torch a script may still come to import torch._dynamo before spares load.
constexpr double kAfterTorchSeconds = 3;
constexpr double kAfterEngineStepSeconds = 0.2;

/// A spare takes about 300 MiB, and the job must keep at least as much to grow in.
constexpr uint64_t kBytesPerSpare = uint64_t{600} << 20;

}  // namespace

Spares::Spares(boost::asio::io_context& io, const options::Settings& settings, LogLayout& layout)
    : io_(io),
      settings_(settings),
      layout_(layout),
      for_engine_(settings.program.kind == Kind::kEngine),
      lessons_(settings.slots.size()),
      timer_(io) {
  // The engine's one spare must fit any slot.
  const bool slots_differ = settings.virtual_local_rank || !settings.slots.front().cpus.empty() ||
                            !settings.output.redirects.by_local_rank.empty() ||
                            !settings.output.tee.by_local_rank.empty();
  enabled_ = settings.warm_spares && settings.may_restart() &&
             (for_engine_ ? !slots_differ : settings.program.kind <= Kind::kModule);
}

void Spares::on_attempt(std::vector<os::Environment> environments, bool warm) {
  environments_ = std::move(environments);
  if (warm) return load_after(kAfterLastImportSeconds);
  lessons_.assign(lessons_.size(), {});
}

void Spares::on_message(int local_rank, const channel::Up& message) {
  if (!enabled_) return;
  if (const auto* imported = std::get_if<channel::Imported>(&message)) learn(local_rank, *imported);
  const bool stepped = for_engine_ && std::holds_alternative<channel::Progress>(message);
  if (stepped && waiting_.empty() && !timer_.pending() && last_said_.empty()) {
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
  const uint64_t wanted = kBytesPerSpare * (for_engine_ ? 1 : lessons_.size());
  const uint64_t available = os::Resources().memory_available_bytes();
  return available >= wanted ? ""
                             : fmt::format("spares want {} MiB of free memory, and there are {}",
                                           wanted >> 20, available >> 20);
}

void Spares::load() {
  const auto knows_torch = [](const Lesson& lesson) {
    return std::ranges::find(lesson.modules, "torch") != lesson.modules.end();
  };
  if (!for_engine_ && !std::ranges::all_of(lessons_, knows_torch)) return;
  waiting_.clear();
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
  for (const auto& spare : waiting_) {
    spare->watch({.on_message = [this](const channel::Up& message) {
      if (!std::holds_alternative<channel::SpareReady>(message)) return;
      if (std::ranges::all_of(waiting_, &Worker::is_ready_spare)) log::debug("the spares are ready");
    }});
  }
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
