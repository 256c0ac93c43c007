#include "launcher_channel.hpp"

#include <poll.h>
#include <semaphore.h>
#include <sys/socket.h>

#include <csignal>
#include <future>

#include "dtrain/common/environment.hpp"
#include "dtrain/common/files.hpp"
#include "dtrain/common/lines.hpp"
#include "dtrain/common/text.hpp"
#include "dtrain/common/unix_socket.hpp"
#include "dtrain/engine/config/interpreter.hpp"
#include "stacks.hpp"

namespace dtrain::engine {
namespace {

constexpr std::chrono::milliseconds kProgressInterval{250};

std::atomic<int> received_signal = 0;
std::atomic<bool> save_requested = false;
/// Posted after each order and each stop signal. Unlike a condition variable, a signal handler may use it.
sem_t news;

UniqueFd connect_to_launcher() {
  const std::string name = variable(channel::kAddressVariable);
  return name.empty() ? UniqueFd() : connect_unix("@" + name);
}

/// Nothing unless the main thread is in the user's Python code, and lets another thread have the GIL.
std::optional<std::string> python_stack() {
  if (interpreter() == nullptr) return std::nullopt;
  std::packaged_task asking([] { return interpreter()->stack(); });
  std::future<std::string> answer = asking.get_future();
  std::thread(std::move(asking)).detach();
  if (answer.wait_for(std::chrono::milliseconds(200)) != std::future_status::ready) return std::nullopt;
  std::string text = answer.get();
  return text.empty() ? std::nullopt : std::optional(std::move(text));
}

std::chrono::duration<double> check_interval() {
  return std::chrono::duration<double>(
      std::clamp(parse_number<double>(variable(channel::kCheckIntervalVariable)).value_or(5), 0.01, 3600.0));
}

}  // namespace

LauncherChannel::LauncherChannel()
    : socket_(connect_to_launcher()), watch_([this] {
        if (halted_ || abandoned_ || (!training_ && stop_signal() != 0)) throw Interrupted();
      }) {
  received_signal = 0;
  ::sem_init(&news, /*pshared=*/0, 0);
  for (const int number : {SIGPIPE, SIGXFSZ, SIGUSR2}) std::signal(number, SIG_IGN);
  std::signal(SIGUSR1, [](int) { save_requested = true; });
  report_crashes_to(socket_ ? socket_.get() : STDERR_FILENO);
  if (!socket_) return;
  send(channel::Hello{.answers = true});
  listener_ = std::thread([this] { listen(); });
}

void LauncherChannel::announce(bool regroups) {
  struct sigaction action{};
  action.sa_handler = [](int number) {
    received_signal = number;
    ::sem_post(&news);
  };
  action.sa_flags = SA_RESTART;
  for (const int number : {SIGTERM, SIGINT}) ::sigaction(number, &action, nullptr);
  send(channel::Hello{.answers = true, .regroups = regroups});
}

int LauncherChannel::stop_signal() { return received_signal; }

bool LauncherChannel::take_save_request() { return save_requested.exchange(false); }

void LauncherChannel::begin_training(bool on_gpu) {
  meter_.begin(on_gpu);
  training_ = true;
  reported_.reset();
}

void LauncherChannel::send(const channel::Up& message) {
  const std::scoped_lock lock(sending_);
  if (socket_) write_all(socket_.get(), channel::encode(message));
}

void LauncherChannel::report_progress(const channel::Progress& progress) {
  if (const auto figures = meter_.end_step(progress.step == progress.total_steps)) send(*figures);
  const auto now = Watch::Clock::now();
  const bool due =
      !reported_ || now - *reported_ >= kProgressInterval || progress.step == progress.total_steps;
  if (!due) return;
  if (!std::exchange(reported_, now)) send(channel::Stepped{});
  send(progress);
}

void LauncherChannel::report_failure(const channel::Exception& exception) {
  report_exit();
  send(exception);
  if (!socket_) {
    write_all(STDERR_FILENO, fmt::format("dtrain: {}\n{}", exception.message, exception.traceback));
  }
}

void LauncherChannel::report_exit() { send(watch_.sample()); }

void LauncherChannel::close() {
  report_exit();
  if (!socket_) return;
  ::shutdown(socket_.get(), SHUT_RDWR);
  listener_.join();
  const std::scoped_lock lock(sending_);
  socket_ = {};
}

void LauncherChannel::listen() {
  const auto interval = check_interval();
  LineBuffer unread;
  while (true) {
    pollfd readable{.fd = socket_.get(), .events = POLLIN};
    if (::poll(&readable, 1, static_cast<int>(interval.count() * 1000)) <= 0) {
      if (watch_.waited() >= interval) send(channel::Waiting{watch_.waited().count()});
      continue;
    }
    std::array<char, 16384> block;
    const ssize_t count = ::read(socket_.get(), block.data(), block.size());
    if (count <= 0) break;
    unread.append({block.data(), static_cast<size_t>(count)});
    while (const auto line = unread.take_line()) {
      if (const auto message = channel::decode_down(*line)) obey(*message);
    }
  }
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  ::sem_post(&news);
}

void LauncherChannel::obey(const channel::Down& message) {
  if (std::holds_alternative<channel::SampleRequest>(message)) {
    channel::WorkerSample sample = watch_.sample();
    if (!sample.waiting) {
      sample.stack = python_stack().or_else([] { return std::optional(main_thread_stack()); }).value();
    }
    send(sample);
    return;
  }
  if (const auto* measure = std::get_if<channel::Measure>(&message)) {
    return meter_.set_interval(measure->interval_seconds);
  }
  if (const auto* request = std::get_if<channel::ProfileRequest>(&message)) {
    return std::thread([this, request = *request] { send(meter_.profile(request)); }).detach();
  }
  if (std::holds_alternative<channel::Abandon>(message)) {
    abandoned_ = true;
    return;
  }
  const std::scoped_lock lock(mutex_);
  halted_ = std::holds_alternative<channel::Halt>(message);
  if (!halted_) start_ = std::get<channel::Start>(message);
  ::sem_post(&news);
}

bool LauncherChannel::wait_until(const std::function<bool()>& condition) {
  for (;; ::sem_wait(&news)) {
    const std::scoped_lock lock(mutex_);
    if (stop_signal() != 0 || closed_) return false;
    if (condition()) return true;
  }
}

bool LauncherChannel::wait_for_start() {
  std::optional<channel::Start> start;
  if (!wait_until([&] { return (start = std::exchange(start_, std::nullopt)).has_value(); })) return false;
  for (const std::string& entry : start->environment) {
    if (const auto parts = split_once(entry, '=')) {
      ::setenv(std::string(parts->first).c_str(), std::string(parts->second).c_str(), /*overwrite=*/1);
    }
  }
  return true;
}

bool LauncherChannel::wait_as_spare() {
  send(channel::SpareReady{});
  return wait_for_start();
}

bool LauncherChannel::wait_for_next_attempt() {
  training_ = false;
  if (!wait_until([&] { return halted_.load(); })) return false;
  watch_.end();
  send(channel::Halted{});
  return wait_for_start();
}

}  // namespace dtrain::engine
