#include "dtrain/launcher/os/signal_names.hpp"

#include <algorithm>
#include <array>
#include <csignal>

#include "dtrain/common/text.hpp"

namespace dtrain::os {
namespace {

struct Named {
  int number;
  std::string_view name;
  std::string_view words = {};
};

// glibc has sigabbrev_np only from 2.32, and the words are those in logs, whatever this host would say.
constexpr auto kSignals = std::to_array<Named>({
    {SIGSEGV, "SIGSEGV", "Segmentation fault"},
    {SIGABRT, "SIGABRT", "Aborted"},
    {SIGBUS, "SIGBUS", "Bus error"},
    {SIGILL, "SIGILL", "Illegal instruction"},
    {SIGFPE, "SIGFPE", "Floating point exception"},
    {SIGKILL, "SIGKILL", "Killed"},
    {SIGTERM, "SIGTERM", "Terminated"},
    {SIGINT, "SIGINT", "Interrupt"},
    {SIGHUP, "SIGHUP", "Hangup"},
    {SIGQUIT, "SIGQUIT", "Quit"},
    {SIGPIPE, "SIGPIPE", "Broken pipe"},
    {SIGALRM, "SIGALRM", "Alarm clock"},
    {SIGTRAP, "SIGTRAP", "Trace/breakpoint trap"},
    {SIGSYS, "SIGSYS", "Bad system call"},
    {SIGUSR1, "SIGUSR1", "User defined signal 1"},
    {SIGUSR2, "SIGUSR2", "User defined signal 2"},
    {SIGXCPU, "SIGXCPU", "CPU time limit exceeded"},
    {SIGXFSZ, "SIGXFSZ", "File size limit exceeded"},
    {SIGCHLD, "SIGCHLD"},
    {SIGCONT, "SIGCONT"},
    {SIGSTOP, "SIGSTOP"},
    {SIGTSTP, "SIGTSTP"},
    {SIGTTIN, "SIGTTIN"},
    {SIGTTOU, "SIGTTOU"},
    {SIGURG, "SIGURG"},
    {SIGPROF, "SIGPROF"},
    {SIGIO, "SIGIO"},
    {SIGVTALRM, "SIGVTALRM"},
    {SIGPWR, "SIGPWR"},
    {SIGWINCH, "SIGWINCH"},
});

}  // namespace

std::string signal_name(int signal) {
  const auto* found = std::ranges::find(kSignals, signal, &Named::number);
  return found == kSignals.end() ? "signal " + std::to_string(signal) : std::string(found->name);
}

std::optional<int> signal_number(std::string_view name) {
  const auto* found = std::ranges::find(kSignals, name, &Named::name);
  return found == kSignals.end() ? std::nullopt : std::optional(found->number);
}

std::string_view signal_words(int number) {
  const auto* found = std::ranges::find(kSignals, number, &Named::number);
  return found == kSignals.end() ? "" : found->words;
}

int signal_named_in(std::string_view text) {
  for (const auto& [number, name, words] : kSignals) {
    if (!words.empty() && (text.contains(name) || text.contains(words))) return number;
  }
  return text.contains("Floating-point exception") ? SIGFPE : 0;
}

}  // namespace dtrain::os
