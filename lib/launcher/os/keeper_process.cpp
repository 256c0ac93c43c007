#include "keeper_process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <deque>
#include <map>
#include <set>

#include <fmt/format.h>

#include "dtrain/common/clock.hpp"
#include "dtrain/launcher/os/resources.hpp"

namespace dtrain::os {
namespace {

using Type = ChildEvent::Type;

/// How long an abandoned keeper goes on with processes that SIGKILL does not end.
constexpr double kGiveUpSeconds = 60;
/// A process may fork between being listed and being killed, so killing is repeated.
constexpr int kKillIntervalMs = 20;
/// The launcher passes on a signal well within this time of getting it.
constexpr double kRepeatSeconds = 2;

/// A copy of one of the launcher's sockets would keep its peer from seeing it close.
void close_inherited(int socket, std::span<const Launch> launches) {
  std::set<int> needed{STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO, socket};
  for (const Launch& launch : launches) {
    needed.insert({launch.input.get(), launch.output.get(), launch.errors.get()});
  }
  close_descriptors_except(needed);
}

/// Runs between vfork and exec, so it makes system calls only. Returns if one fails.
void become(const Launch& launch, const ExecArguments& command, pid_t keeper) {
  ::setsid();
  if (::prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || ::getppid() != keeper) return;
  if (launch.input && ::dup2(launch.input.get(), STDIN_FILENO) < 0) return;
  if (launch.output && ::dup2(launch.output.get(), STDOUT_FILENO) < 0) return;
  if (launch.errors && ::dup2(launch.errors.get(), STDERR_FILENO) < 0) return;
  if (!launch.cpus.empty() && !bind_to_cpus(launch.cpus)) return;
  rlimit descriptors{};
  ::getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = raise_descriptor_limit();
  ::setrlimit(RLIMIT_NOFILE, &descriptors);
  sigset_t none;
  sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
  command.execute(launch.program);
}

ChildEvent spawn(const Launch& launch) {
  const ExecArguments command(launch.arguments, launch.environment);
  const pid_t keeper = ::getpid();

  std::array<int, 2> failure{};  // Carries errno back; exec closes it.
  if (::pipe2(failure.data(), O_CLOEXEC) != 0) return {.type = Type::kStartFailed, .error = errno};
  const UniqueFd reader(failure[0]);
  // posix_spawn cannot set the parent-death signal or the affinity.
  const pid_t pid = ::vfork();  // NOLINT(bugprone-unsafe-functions)
  if (pid == 0) {
    become(launch, command, keeper);
    std::ignore = ::write(failure[1], &errno, sizeof(int));
    ::_exit(127);
  }
  int error = pid < 0 ? errno : 0;
  ::close(failure[1]);
  std::ignore = ::read(reader.get(), &error, sizeof error);
  if (error != 0) return {.type = Type::kStartFailed, .error = error};
  return {.type = Type::kStarted, .pid = pid};
}

/// LLVM's and Intel's OpenMP keep a file for each process that loads them, and remove it only in a clean
/// exit.
void remove_openmp_file(pid_t pid) {
  ::unlink(fmt::format("/dev/shm/__KMP_REGISTERED_LIB_{}_{}", pid, ::getuid()).c_str());
}

class KeeperProcess {
 public:
  explicit KeeperProcess(int socket) : socket_(socket) {
    sigset_t signals;
    sigfillset(&signals);
    ::sigprocmask(SIG_SETMASK, &signals, nullptr);
    signals_ = ::signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK);
  }

  void start(const Launch& launch) {
    ChildEvent event = spawn(launch);
    event.child = children_.size();
    children_.push_back({.pid = event.pid, .running = event.pid != 0});
    for (const UniqueFd* fd : {&launch.input, &launch.output, &launch.errors}) ::close(fd->get());
    tell(event);
  }

  void run() {
    while (reap() && monotonic_seconds() < give_up_time_) {
      std::array<pollfd, 2> watched{
          {{.fd = signals_, .events = POLLIN},
           {.fd = socket_, .events = static_cast<short>(unsent_.empty() ? POLLIN : POLLIN | POLLOUT)}}};
      const int ready = ::poll(watched.data(), watched.size(), killing_ ? kKillIntervalMs : -1);
      if (ready == 0) signal_descendants(SIGKILL, /*strays_only=*/false);
      if (watched[1].revents & POLLOUT) flush(MSG_DONTWAIT);
      if (watched[1].revents & ~POLLOUT) obey();
    }
    tell({.type = Type::kAllGone});
    flush(0);
  }

 private:
  struct Child {
    pid_t pid = 0;
    bool running = false;
    bool group_gone = false;  ///< Until then the kernel cannot reuse `pid`, so signalling it is safe.
  };

  /// Never blocks: a launcher that is not reading must not keep the keeper from killing.
  void tell(const ChildEvent& event) {
    unsent_.push_back(event);
    flush(MSG_DONTWAIT);
  }

  void flush(int flags) {
    for (; !unsent_.empty(); unsent_.pop_front()) {
      if (::send(socket_, &unsent_.front(), sizeof(ChildEvent), flags) < 0 && errno == EAGAIN) return;
    }
  }

  /// Nothing has cause to signal the keeper, so a service manager that does is signalling the whole job.
  void read_signals() {
    for (signalfd_siginfo info{}; ::read(signals_, &info, sizeof info) == sizeof info;) {
      if (info.ssi_signo == SIGCHLD || info.ssi_signo == SIGCONT) continue;
      const std::string sender = find_process(static_cast<pid_t>(info.ssi_pid)).value_or(Process{}).name;
      if (sender == "slurmstepd" || sender == "systemd") sent_to_all_[info.ssi_signo] = monotonic_seconds();
    }
  }

  /// Returns whether any descendant is left.
  bool reap() {
    read_signals();
    int status = 0;
    rusage usage{};
    pid_t pid = 0;
    while ((pid = ::wait4(-1, &status, WNOHANG, &usage)) > 0) {
      remove_openmp_file(pid);
      const auto child = std::ranges::find_if(children_, [&](Child& c) { return c.running && c.pid == pid; });
      if (child == children_.end()) continue;
      child->running = false;
      tell({.type = Type::kExited,
            .child = static_cast<size_t>(child - children_.begin()),
            .status = status,
            .peak_memory_bytes = static_cast<uint64_t>(usage.ru_maxrss) * 1024});
    }
    const bool any_left = pid == 0;
    for (size_t index = 0; index < children_.size(); ++index) {
      Child& child = children_[index];
      if (child.running || child.group_gone) continue;
      child.group_gone = !any_left || child.pid == 0 || (::kill(-child.pid, 0) != 0 && errno == ESRCH);
      if (child.group_gone) tell({.type = Type::kGroupGone, .child = index});
    }
    return any_left;
  }

  void obey() {
    KeeperCommand command;
    if (::recv(socket_, &command, sizeof command, 0) != sizeof command) {
      command = {.type = KeeperCommand::Type::kKillAll};
      socket_ = -1;
      give_up_time_ = monotonic_seconds() + kGiveUpSeconds;
    }
    read_signals();
    const auto sent = sent_to_all_.find(command.signal);
    if (sent != sent_to_all_.end() && monotonic_seconds() - sent->second < kRepeatSeconds) return;
    switch (command.type) {
      case KeeperCommand::Type::kSignalProcess:
        ::kill(command.process, command.signal);
        break;
      case KeeperCommand::Type::kSignalGroup:
        signal_group(children_.at(command.child), command.signal);
        break;
      case KeeperCommand::Type::kSignalStrays:
        signal_descendants(command.signal, /*strays_only=*/true);
        break;
      case KeeperCommand::Type::kKillAll:
        killing_ = true;
        for (const Child& child : children_) signal_group(child, SIGKILL);
        signal_descendants(SIGKILL, /*strays_only=*/false);
        break;
      case KeeperCommand::Type::kRelease:
        ::_exit(0);
    }
  }

  static void signal_group(const Child& child, int signal) {
    if (child.pid != 0 && !child.group_gone) ::kill(-child.pid, signal);
  }

  void signal_descendants(int signal, bool strays_only) const {
    for (const Process& process : descendants(::getpid())) {
      const bool stray = !std::ranges::contains(children_, process.group, &Child::pid);
      if (stray || !strays_only) ::kill(process.pid, signal);
    }
  }

  int socket_;
  int signals_ = -1;
  std::vector<Child> children_;
  std::deque<ChildEvent> unsent_;
  std::map<int, double> sent_to_all_;  ///< When, by signal.
  bool killing_ = false;
  double give_up_time_ = std::numeric_limits<double>::infinity();
};

}  // namespace

void run_keeper(int socket, std::span<const Launch> launches) noexcept {
  ::setsid();  // Out of reach of signals to the launcher's group.
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  rename_process(kKeeperName);
  close_inherited(socket, launches);
  KeeperProcess keeper(socket);
  for (const Launch& launch : launches) keeper.start(launch);
  for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) ::close(fd);
  keeper.run();
  ::_exit(0);
}

}  // namespace dtrain::os
