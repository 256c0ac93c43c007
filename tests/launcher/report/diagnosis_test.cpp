#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "dtrain/launcher/report/diagnosis/traceback.hpp"
#include "job.hpp"

namespace dtrain::report {
namespace {

using Catch::Matchers::ContainsSubstring;

std::string evidence_text(const Cause& cause) {
  std::string text;
  for (const std::string& line : cause.evidence) text += line + '\n';
  return text;
}

std::string watchdog_timeout(int sequence, std::string_view operation) {
  return fmt::format(
      "[E ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation timeout: "
      "WorkNCCL(SeqNum={}, OpType={}, NumelIn=8, NumelOut=8, Timeout(ms)=600000) ran for 600019 ms\n",
      sequence, operation);
}

}  // namespace

TEST_CASE("ranks that finish at different times have not failed") {
  Job job(3);
  job.exits(1, 0);
  job.waits(0, "all_reduce", 4);
  CHECK_FALSE(job.diagnosis().root_cause);
}

TEST_CASE("a failure that a worker calls its own is not judged by its words") {
  Job job(2);
  job.raises(1, "cannot read Connection closed by peer.npy");
  job[1].exception->failure = channel::Failure::kOwn;
  CHECK(job.cause().kind == Kind::kException);
  CHECK(job.cause().ranks == Ranks{1});
}

TEST_CASE("an exception is the cause even when its victims speak and exit first") {
  Job job(4);
  job.raises(0, kLostPeer);
  job.exits(0, 1);
  job.raises(1, "whatever the engine says");
  job[1].exception->failure = channel::Failure::kLostPeer;
  CHECK(job.diagnosis().confidence == Confidence::kOpen);
  CHECK(job.cause().kind == Kind::kUnknown);

  job.raises(2, "ValueError: corrupt shard 17");
  CHECK(job.diagnosis().confidence == Confidence::kLikely);
  job.stop(2);
  job.stop(3);
  job.dies(2, SIGTERM);
  job.raises(3, "KeyboardInterrupt");
  const Diagnosis diagnosis = job.diagnosis();
  CHECK(diagnosis.root_cause->ranks == Ranks{2});
  CHECK(diagnosis.root_cause->exit_code == 1);
  CHECK(diagnosis.other_causes.empty());
  CHECK(diagnosis.victims == Ranks{0, 1});
  CHECK(diagnosis.stopped == Ranks{3});
}

TEST_CASE("like exceptions are one cause, even just after the stop, and unlike ones are each kept") {
  Job job(4);
  job.raises(1, "KeyError: 'shard 1'");
  job.raises(2, "OSError: disk");
  job.raises(0, "KeyError: 'shard 0'");
  job.stop(3);
  job.raises(3, "KeyError: 'shard 3'");
  const Diagnosis diagnosis = job.diagnosis();
  CHECK(diagnosis.root_cause->ranks == Ranks{0, 1, 3});
  CHECK_THAT(evidence_text(*diagnosis.root_cause), ContainsSubstring("rank 0: KeyError: 'shard 0'"));
  REQUIRE(diagnosis.other_causes.size() == 1);
  CHECK(diagnosis.other_causes[0].message == "OSError: disk");
}

TEST_CASE("a user's own network error is no victim's, and a wrapped victim's is") {
  Job job(2);
  job.raises(0, "RuntimeError: step failed");
  job[0].exception->traceback = traceback_of(kLostPeer) +
                                "\nThe above exception was the direct cause of the following exception:\n\n" +
                                traceback_of("RuntimeError: step failed");
  job.raises(1, "ConnectionResetError: [Errno 104] Connection reset by peer");
  CHECK(job.cause().ranks == Ranks{1});
  CHECK(job.diagnosis().victims == Ranks{0});
}

TEST_CASE("a printed traceback explains an exit code only if it is among the last words") {
  Job job(1);
  job[0].stderr_tail = "loading\n" + traceback_of("ValueError: bad") + "Exception ignored in: <x>\n" +
                       traceback_of("OSError: closed");
  job.exits(0, 3);
  CHECK(job.cause().kind == Kind::kException);
  CHECK(job.cause().message == "ValueError: bad");
  CHECK(job.cause().exit_code == 3);
  for (int step = 0; step < 50; ++step) job[0].stderr_tail += fmt::format("step {}\n", step);
  job[0].stderr_tail += traceback_of("ValueError: bad");
  for (int step = 0; step < 50; ++step) job[0].stderr_tail += fmt::format("step {}\n", step);
  CHECK(job.cause().kind == Kind::kExitCode);
  CHECK(job.cause().message == "exit code 3: step 49");
}

TEST_CASE("clocks that disagree between hosts change nothing") {
  for (const double skew : {-100.0, 100.0}) {
    Job job(2, /*ranks_per_node=*/1);
    job.raises(0, "RuntimeError: words that no table has");
    job.now += skew;
    job.dies(1, SIGSEGV);
    CHECK(job.cause().ranks == Ranks{1});
  }
}

TEST_CASE("the OOM killer is told apart from another SIGKILL, and both are certain at once") {
  Job job(2);
  job.dies(1, SIGKILL);
  job[1].exit->peak_memory_bytes = uint64_t{15} << 30;
  CHECK(job.cause().kind == Kind::kSignal);
  CHECK(job.diagnosis().confidence == Confidence::kCertain);
  job.node(1).oom_kills = 1;
  CHECK(job.cause().kind == Kind::kOutOfMemory);
  CHECK(job.cause().exit_code == 137);
  CHECK(job.diagnosis().confidence == Confidence::kCertain);
  CHECK(evidence_text(job.cause()) == "the memory limit is 16 GiB\nthe rank had used 15 GiB\n");

  job[1].exit.reset();
  job.raises(1, "RuntimeError: DataLoader worker (pid 77) is killed by signal: Killed.");
  CHECK(job.cause().kind == Kind::kOutOfMemory);
}

TEST_CASE("a crash under a shell keeps its signal and stack") {
  Job job(1);
  job[0].crash_stack = "Fatal Python error: Bus error\n";
  job.node(0).shm_size_bytes = job.node(0).shm_used_bytes = 64 << 20;
  job.exits(0, 135);
  CHECK(job.cause().message == "SIGBUS (Bus error)");
  CHECK(job.cause().traceback == job[0].crash_stack);
  CHECK_THAT(evidence_text(job.cause()),
             ContainsSubstring("/dev/shm holds 64 MiB, of which 64 MiB is in use"));
}

TEST_CASE("a crash that dtrain stopped the job for stays the cause when its exit comes later") {
  Job job(2);
  job[1].crash_stack = "Fatal Python error: Segmentation fault\n";
  CHECK(job.cause().ranks == Ranks{1});
  job.stop(0);
  job.stop(1);
  job.dies(0, SIGTERM);
  job.dies(1, SIGSEGV);
  CHECK(job.cause().ranks == Ranks{1});
  CHECK(job.cause().exit_code == 139);
}

TEST_CASE("a CUDA error in the watchdog's abort is a cause, with the kernel's Xid line") {
  Job job(2);
  job[0].stderr_tail = watchdog_timeout(5, "ALLREDUCE");
  job.dies(0, SIGABRT);
  job[1].stderr_tail =
      "  what():  watchdog thread terminated with exception: CUDA error: uncorrectable ECC error "
      "encountered\n";
  job.dies(1, SIGABRT);
  job.node(1).kernel_lines = {"NVRM: Xid (PCI:0000:3b:00): 48, double bit ECC error"};
  CHECK(job.cause().ranks == Ranks{1});
  CHECK_THAT(job.cause().message, ContainsSubstring("uncorrectable ECC error"));
  CHECK_THAT(evidence_text(job.cause()), ContainsSubstring("Xid (PCI:0000:3b:00): 48"));
  CHECK(job.diagnosis().victims == Ranks{0});
}

TEST_CASE("an abort is told by its exception, and not by a warning of the same error") {
  Job job(1);
  job[0].stderr_tail =
      "[rank0]:[W110 10:23:32.139 CUDAGuardImpl.h:126] Warning: CUDA warning: device-side assert triggered "
      "(function destroyEvent)\nterminate called after throwing an instance of 'c10::AcceleratorError'\n"
      "  what():  CUDA error: device-side assert triggered\n";
  job.dies(0, SIGABRT);
  CHECK(job.cause().message == "SIGABRT (Aborted): CUDA error: device-side assert triggered");
  CHECK_THAT(job.cause().hint, ContainsSubstring("out of range"));
}

TEST_CASE("the rank that others wait for is the one that hangs") {
  Job job(4);
  job.evidence.waited_seconds = 60;
  for (const int rank : {0, 1, 3}) job.waits(rank, "all_reduce", 5);
  job.works(2, 4);
  CHECK(job.cause().kind == Kind::kHang);
  CHECK(job.cause().message == "ranks 0-1, 3 waited 1m00s in all_reduce (collective 5) for rank 2");
  CHECK_THAT(job.cause().traceback, ContainsSubstring("in prepare"));

  SECTION("and not a busy rank outside the group") {
    job.works(3, 4);
    for (const int rank : {0, 1}) {
      job[rank].sample->collectives[0] = {
          .group = "1", .name = "all_reduce", .sequence = 1, .pending = true, .members = {0, 1, 2}};
    }
    CHECK(job.cause().ranks == Ranks{2});
  }
  SECTION("unless all are in the same collective") {
    job.waits(2, "all_reduce", 5);
    CHECK(job.cause().kind == Kind::kHang);
    CHECK(job.cause().ranks.empty());
    CHECK_THAT(job.cause().hint, ContainsSubstring("network"));
  }
  SECTION("and a suspended rank is missing even from a collective that it has entered") {
    job.waits(2, "all_reduce", 5);
    job[1].process_state = 'T';
    CHECK(job.cause().ranks == Ranks{1});
  }
}

TEST_CASE("a rank that wakes after the others gave up is still the one that hung") {
  Job job(3);
  for (const int rank : {0, 2, 1}) {
    job.waits(rank, "all_reduce", 5);
    job[rank].sample->collectives[0].seconds = rank == 1 ? 0.01 : 3;
    job.raises(rank, rank == 0 ? kTimedOut : kLostPeer);
  }
  CHECK(job.cause().kind == Kind::kHang);
  CHECK(job.cause().ranks == Ranks{1});
}

TEST_CASE("a tie shows both sides' lines") {
  Job job(2);
  job.waits(0, "all_reduce", 4);
  job.waits(1, "broadcast", 4);
  job[1].sample->stack = "  File \"/job/train.py\", line 12, in share\n";
  job.evidence.waited_seconds = 60;
  CHECK_THAT(evidence_text(job.cause()), ContainsSubstring("rank 0 is at train.py:88 in main") &&
                                             ContainsSubstring("rank 1 is at train.py:12 in share"));
}

TEST_CASE("warnings say nothing of a SIGKILL, and a list of modules is no stack") {
  Job job(1);
  job[0].stderr_tail =
      "/job/train.py:3: UserWarning: No GPU found\n  warnings.warn(\"No GPU found\")\nstep 7\n";
  job.dies(0, SIGKILL);
  CHECK_THAT(evidence_text(job.cause()), ContainsSubstring("step 7") && !ContainsSubstring("No GPU"));
  CHECK(
      relevant_frames(
          "Fatal Python error: Aborted\n\nThread 0x00007f (most recent call first):\n  <no Python frame>\n\n"
          "Extension modules: numpy._core._multiarray_umath, torch._C (total: 2)\n",
          3)
          .empty());
}

TEST_CASE("neither a warning nor a wrapper's code for a signal is a failure to start") {
  const std::string warning =
      "/lib/python3.13/torch/a.py:3: UserWarning: Failed to initialize NumPy: No module named 'numpy'\n  cpu "
      "= 1\n";
  const std::string missing = "/usr/bin/python3: No module named helper\n";
  const auto cause_of = [](const std::string& output, int code) {
    Job job(1);
    job[0].stderr_tail = output;
    job.exits(0, code);
    return job.cause();
  };
  CHECK(cause_of(warning, 1).message == "exit code 1");
  CHECK_FALSE(cause_of(warning, 1).permanent);
  CHECK_FALSE(cause_of(missing, 137).permanent);
  CHECK(cause_of(warning + missing, 1).permanent);
}

TEST_CASE("a mismatch blames the minority, or both sides of a tie, and names both calls") {
  Job job(3);
  job.evidence.waited_seconds = 60;
  job.waits(0, "all_reduce", 5);
  job.waits(1, "broadcast", 5);
  job.works(2, 4);
  CHECK(job.cause().ranks == Ranks{0, 1});
  job.waits(2, "all_reduce", 5);
  CHECK(job.cause().kind == Kind::kCollectiveMismatch);
  CHECK(job.cause().ranks == Ranks{1});
  CHECK(
      job.cause().message ==
      "collective 5 differs: ranks 0, 2 called all_reduce of Float[8]; rank 1 called broadcast of Float[8]");
}

TEST_CASE("the rank that Gloo aborts for a wrong size is blamed only if it is the odd one") {
  Job job(3);
  job[0].stderr_tail =
      "  what():  [enforce fail at pair.cc:464] op.preamble.length <= op.nbytes. 1336 vs 668\n";
  job.dies(0, SIGABRT);
  CHECK(job.diagnosis().confidence == Confidence::kOpen);
  job.waits(1, "all_reduce", 5, "Float[2000]");
  job.waits(2, "all_reduce", 5, "Float[1000]");
  CHECK(job.cause().ranks == Ranks{1});
  job.waits(2, "all_reduce", 5, "Float[2000]");
  CHECK(job.cause().ranks == Ranks{0});
}

TEST_CASE("NCCL's messages alone tell a mismatch from a stuck network") {
  Job job(3);
  for (const int rank : {0, 1, 2}) {
    job[rank].stderr_tail = watchdog_timeout(9, "ALLREDUCE");
    job.dies(rank, SIGABRT);
  }
  CHECK(job.cause().kind == Kind::kHang);
  CHECK(job.cause().ranks.empty());
  job[2].stderr_tail = watchdog_timeout(9, "BROADCAST");
  CHECK(job.cause().kind == Kind::kCollectiveMismatch);
  CHECK(job.cause().ranks == Ranks{2});
}

TEST_CASE("SIGTERM to the workers is preemption once the launcher, or every worker, has it") {
  Job job(3);
  job.dies(1, SIGTERM);
  job.raises(0, kLostPeer);
  CHECK(job.diagnosis().confidence == Confidence::kOpen);
  CHECK(job.cause().kind == Kind::kSignal);
  SECTION("the launcher") { job.node(0).stop_signal = SIGTERM; }
  SECTION("every worker") { job.dies(2, SIGTERM); }
  CHECK(job.cause().kind == Kind::kPreempted);
  CHECK(job.cause().exit_code == 143);
}

TEST_CASE("a user's stop has no cause, and a lost node's ranks are one") {
  Job job(4, /*ranks_per_node=*/2);
  job.raises(0, kLostPeer);
  job.node(2).lost = "its launcher died";
  CHECK(job.cause().kind == Kind::kNodeLost);
  CHECK(job.cause().ranks == Ranks{2, 3});
  CHECK(job.cause().exit_code == 137);
  job.node(0).stop_signal = SIGINT;
  CHECK_FALSE(job.diagnosis().root_cause);
}

TEST_CASE("victims alone give no guess, only what was seen") {
  Job job(2);
  job.raises(0, kLostPeer);
  job.raises(1, kLostPeer);
  CHECK(job.cause().kind == Kind::kUnknown);
  CHECK(job.cause().ranks.empty());
  CHECK_THAT(evidence_text(job.cause()), ContainsSubstring("ranks 0-1: Connection closed"));
}

}  // namespace dtrain::report
