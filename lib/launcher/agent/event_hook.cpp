#include "event_hook.hpp"

#include "dtrain/common/error.hpp"
#include "dtrain/launcher/os/log.hpp"

namespace dtrain::agent {
namespace {

constexpr double kTurnSeconds = 1;
constexpr double kCommandSeconds = 60;
constexpr double kLastCommandsSeconds = 10;
constexpr size_t kMostWaitingEvents = 1000;

}  // namespace

EventHook::EventHook(boost::asio::io_context& io, std::string command, const os::Environment& environment)
    : io_(io), command_(std::move(command)), environment_(environment), turn_timer_(io), last_timer_(io) {}

void EventHook::send(std::string event) {
  if (waiting_.size() == kMostWaitingEvents) waiting_.pop_front();
  waiting_.push_back(std::move(event));
  if (!turn_timer_.pending()) start_next();
}

void EventHook::start_next() {
  turn_timer_.cancel();
  if (waiting_.empty()) {
    if (running_.empty() && on_finished_) std::exchange(on_finished_, nullptr)();
    return;
  }
  const auto command = running_.emplace(running_.end());
  const auto on_result = [this, command](const std::string& failure) {
    if (failure.empty()) {
      (*command)->release();  // A mailer may have left its delivery to a process of its own.
    } else if (!std::exchange(has_warned_, true)) {
      log::warning("the command of --on-event {}. The job is not affected.", failure);
    }
    const bool was_latest = std::next(command) == running_.end();
    running_.erase(command);
    if (was_latest || waiting_.empty()) start_next();
  };
  const std::string event = std::move(waiting_.front());
  waiting_.pop_front();
  // At the end there is no time to take turns for long.
  turn_timer_.set(on_finished_ ? kTurnSeconds / static_cast<double>(waiting_.size() + 1) : kTurnSeconds,
                  [this] { start_next(); });
  try {
    command->emplace(io_, ShellCommand::Options{command_, event, kCommandSeconds}, environment_, on_result);
  } catch (const Error& error) {
    log::warning("the command of --on-event could not start: {}", error.what());
    running_.erase(command);
  }
}

void EventHook::finish(std::function<void()> on_finished) {
  if (running_.empty() && waiting_.empty()) return on_finished();
  on_finished_ = std::move(on_finished);
  last_timer_.set(kLastCommandsSeconds, [this] {
    if (!on_finished_) return;
    log::warning("the command of --on-event is killed, {} s after the job's end", kLastCommandsSeconds);
    waiting_.clear();
    running_.clear();
    start_next();
  });
}

}  // namespace dtrain::agent
