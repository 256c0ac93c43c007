#include "stacks.hpp"

#include <execinfo.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <thread>

#include <cpptrace/cpptrace.hpp>
#include <fmt/format.h>

#include "dtrain/common/files.hpp"

namespace dtrain::engine {
namespace {

constexpr int kHandlerFrames = 2;  // The handler, and the kernel's return from it.

struct Frames {
  std::array<void*, 64> addresses{};
  std::atomic<int> count = 0;
};

int crash_fd = STDERR_FILENO;
pthread_t main_thread;
Frames sampled;

int sample_signal() { return SIGRTMIN + 2; }

std::string describe(const Frames& frames) {
  cpptrace::raw_trace trace;
  for (int i = kHandlerFrames; i < frames.count; ++i) {
    trace.frames.push_back(reinterpret_cast<cpptrace::frame_ptr>(frames.addresses[i]) -
                           (i > kHandlerFrames ? 1 : 0));
  }
  std::string text;
  int depth = 0;
  for (const cpptrace::stacktrace_frame& frame : trace.resolve()) {
    const std::string line = frame.line.has_value() ? fmt::format(":{}", frame.line.value()) : "";
    const std::string symbol = frame.symbol.empty() ? "??" : cpptrace::prune_symbol(frame.symbol);
    text += fmt::format("#{} in {} at {}{}\n", depth++, symbol, cpptrace::basename(frame.filename), line);
  }
  return text;
}

const char* heading(int number) {
  switch (number) {
    case SIGSEGV:
      return "Fatal signal SIGSEGV\n";
    case SIGBUS:
      return "Fatal signal SIGBUS\n";
    case SIGFPE:
      return "Fatal signal SIGFPE\n";
    case SIGILL:
      return "Fatal signal SIGILL\n";
    default:
      return "Fatal signal SIGABRT\n";
  }
}

void die_of(int number) {
  std::signal(number, SIG_DFL);
  sigset_t only{};
  ::sigaddset(&only, number);
  ::pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  std::raise(number);
}

// Naming frames allocates, which can hang after a crash, so an alarm ends the process if this does not.
void on_crash(int number) {
  static std::atomic<int> cause;
  cause = number;
  std::signal(SIGALRM, [](int) { die_of(cause); });  // NOLINT(bugprone-signal-handler)
  ::alarm(3);
  write_all(crash_fd, heading(number));
  Frames frames;
  frames.count = ::backtrace(frames.addresses.data(), frames.addresses.size());
  write_all(crash_fd, describe(frames));
  die_of(number);
}

void on_sample(int) { sampled.count = ::backtrace(sampled.addresses.data(), sampled.addresses.size()); }

}  // namespace

void report_crashes_to(int fd) {
  crash_fd = fd;
  main_thread = ::pthread_self();
  ::backtrace(sampled.addresses.data(), 1);  // The first call loads the unwinder, which a handler must not.
  static std::array<char, size_t{256} << 10> spare_stack;  // For a stack overflow.
  const stack_t stack{.ss_sp = spare_stack.data(), .ss_size = spare_stack.size()};
  ::sigaltstack(&stack, nullptr);

  struct sigaction action{};
  action.sa_handler = on_crash;
  action.sa_flags = SA_ONSTACK | SA_RESETHAND;
  for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) ::sigaction(number, &action, nullptr);
  action.sa_handler = on_sample;
  action.sa_flags = SA_RESTART;
  ::sigaction(sample_signal(), &action, nullptr);
}

std::string main_thread_stack() {
  sampled.count = 0;
  ::pthread_kill(main_thread, sample_signal());
  for (int tries = 0; tries < 200 && sampled.count == 0; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return describe(sampled);
}

}  // namespace dtrain::engine
