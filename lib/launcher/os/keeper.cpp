#include "dtrain/launcher/os/keeper.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include <array>
#include <csignal>
#include <set>

#include "dtrain/common/error.hpp"
#include "keeper_process.hpp"

namespace dtrain::os {
namespace {

using Type = ChildEvent::Type;

void command(WatchedFd& socket, const KeeperCommand& command) {
  // The keeper always reads, so a full socket is a matter of microseconds. If it is gone, so is the need.
  constexpr int kPatienceMs = 1000;
  pollfd writable{.fd = socket.get(), .events = POLLOUT};
  while (::send(socket.get(), &command, sizeof command, MSG_NOSIGNAL) < 0 && errno == EAGAIN &&
         ::poll(&writable, 1, kPatienceMs) > 0) {
  }
}

/// Kills what a dead keeper left to this process, sparing other keepers' children and anything older.
/// Its socket closes before its children pass to us, so they may still be found below it.
void kill_orphans(pid_t dead_keeper, uint64_t since_ticks) {
  std::set<pid_t> killed;
  for (bool found = true; std::exchange(found, false);) {
    std::set<pid_t> spared;
    for (const Process& process : descendants(::getpid())) {
      if ((process.name == kKeeperName && process.pid != dead_keeper) || process.start_ticks < since_ticks ||
          spared.contains(process.parent)) {
        spared.insert(process.pid);
      } else if (killed.insert(process.pid).second) {
        ::kill(process.pid, SIGKILL);
        found = true;
      }
    }
  }
}

}  // namespace

std::vector<Launch> launch_into(UniqueFd output, std::string program, std::vector<std::string> arguments,
                                const Environment& environment) {
  std::vector<Launch> launches;
  launches.push_back({.program = std::move(program),
                      .arguments = std::move(arguments),
                      .environment = environment,
                      .input = UniqueFd(::open("/dev/null", O_RDONLY | O_CLOEXEC)),
                      .output = UniqueFd(::fcntl(output.get(), F_DUPFD_CLOEXEC, 0)),
                      .errors = std::move(output)});
  return launches;
}

Keeper::Keeper(boost::asio::io_context& io, std::vector<Launch> launches,
               std::function<void(ChildEvent)> on_event)
    : latest_(launches.size(), Type::kStarted), on_event_(std::move(on_event)), socket_(io, start(launches)) {
  socket_.when_readable([this] { receive(); });
}

UniqueFd Keeper::start(std::span<const Launch> launches) {
  raise_descriptor_limit();
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw Error("cannot start processes: {}. Raise the limit on open files (ulimit -n).", error_text());
  }
  UniqueFd ours(ends[0]);
  const UniqueFd theirs(ends[1]);
  pid_ = ::fork();
  if (pid_ < 0) throw Error("cannot start processes: {}. Check ulimit -u and free memory.", error_text());
  if (pid_ == 0) run_keeper(theirs.get(), launches);
  start_ticks_ = find_process(pid_).value_or(Process{}).start_ticks;
  return ours;
}

void Keeper::signal(size_t child, int signal) {
  command(socket_, {.type = KeeperCommand::Type::kSignalGroup, .child = child, .signal = signal});
}

void Keeper::signal_process(pid_t process, int signal) {
  command(socket_, {.type = KeeperCommand::Type::kSignalProcess, .signal = signal, .process = process});
}

void Keeper::signal_strays(int signal) {
  command(socket_, {.type = KeeperCommand::Type::kSignalStrays, .signal = signal});
}

void Keeper::kill_all() { command(socket_, {.type = KeeperCommand::Type::kKillAll}); }

void Keeper::release() {
  command(socket_, {.type = KeeperCommand::Type::kRelease});
  // Closing with events unread would reset the connection, which the keeper takes for the launcher's death.
  pollfd ended{.fd = socket_.get(), .events = POLLRDHUP};
  if (socket_.is_open()) ::poll(&ended, 1, /*timeout=*/1000);
  socket_.close();
  all_gone_ = true;
}

std::vector<Process> Keeper::remaining() const {
  auto processes = all_gone_ ? std::vector<Process>() : descendants(pid_);
  std::erase_if(processes, [](const Process& process) { return process.state == 'Z'; });
  return processes;
}

void Keeper::receive() {
  while (!all_gone_) {
    ChildEvent event;
    const ssize_t size = ::recv(socket_.get(), &event, sizeof event, 0);
    if (size == sizeof event) {
      deliver(event);
    } else if (size < 0 && errno == EAGAIN) {
      socket_.when_readable([this] { receive(); });
      return;
    } else if (size == 0 || errno != ECONNRESET) {  // A reset only says that a command went unread.
      take_over();
    }
  }
  socket_.close();
}

void Keeper::take_over() {
  kill_orphans(pid_, start_ticks_);
  for (size_t child = 0; child < latest_.size(); ++child) {
    if (latest_[child] == Type::kStarted) deliver({.type = Type::kExited, .child = child, .status = SIGKILL});
    if (latest_[child] != Type::kGroupGone) deliver({.type = Type::kGroupGone, .child = child});
  }
  deliver({.type = Type::kAllGone});
}

void Keeper::deliver(const ChildEvent& event) {
  if (event.type == Type::kAllGone) {
    all_gone_ = true;
  } else {
    latest_.at(event.child) = event.type;
  }
  on_event_(event);
}

}  // namespace dtrain::os
