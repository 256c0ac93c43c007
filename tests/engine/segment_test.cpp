#include "segment.hpp"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <future>

#include <catch2/generators/catch_generators_range.hpp>

#include "catch.hpp"

namespace dtrain::engine {
namespace {

using namespace std::chrono_literals;

void keep_to_this_core() {
  cpu_set_t core;
  CPU_ZERO(&core);
  CPU_SET(::sched_getcpu(), &core);
  ::sched_setaffinity(0, sizeof core, &core);
}

/// What rank 0 says when rank 1 gets `signal` just after their barrier number `barriers`.
std::string complaint(int signal, int barriers) {
  // On one core, waking the sleeper takes the core from the waker in the middle of its barrier.
  keep_to_this_core();
  const auto segment = Segment::open("", {0, 1}, 0);
  const std::string address = segment->address();
  const pid_t peer = ::fork();
  if (peer < 0) return "cannot fork";
  if (peer == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    const auto own = Segment::open(address, {0, 1}, 1);
    ::raise(SIGSTOP);
    while (own) own->barrier(0, 1h, Watch());
    ::_exit(1);
  }
  // Until it has opened the segment, a member looks like one that has left.
  ::waitpid(peer, nullptr, WUNTRACED);
  ::kill(peer, SIGCONT);
  std::string said;
  try {
    for (int passed = 0; passed < barriers; ++passed) segment->barrier(0, 1min, Watch());
    ::kill(peer, signal);
    ::waitid(P_PID, peer, nullptr, WEXITED | WSTOPPED | WNOWAIT);
    int naps = 0;
    const Watch watch([&] {
      if (++naps > 100) throw Error("it goes on waiting");
    });
    while (true) segment->barrier(0, 1ms, watch);
  } catch (const Error& error) {
    said = error.what();
  }
  ::kill(peer, SIGKILL);
  ::waitpid(peer, nullptr, 0);
  return said;
}

TEST_CASE("a barrier notices a rank that dies or is suspended at any point of it") {
  const int barriers = GENERATE(range(1, 41));
  const auto after = [&](int signal) {
    return std::async(std::launch::async, complaint, signal, barriers).get();
  };
  CHECK(after(SIGKILL) == "rank 0 lost its connection to rank 1");
  CHECK(after(SIGSTOP) == "rank 0 timed out waiting for rank 1 after 0.001 s");
}

}  // namespace
}  // namespace dtrain::engine
