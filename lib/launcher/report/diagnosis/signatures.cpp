#include "dtrain/launcher/report/diagnosis/signatures.hpp"

#include <algorithm>
#include <array>

#include "dtrain/launcher/report/diagnosis/patterns.hpp"

namespace dtrain::report {
namespace {

using enum Meaning;

struct Signature {
  Meaning meaning;
  std::string_view pattern;  ///< As PatternSet reads it. `#` is the rank that is blamed.
  std::string_view hint = {};
};

constexpr std::string_view kGpuMemory =
    "Lower the batch size for each GPU, or check with nvidia-smi whether another process holds its memory.";
constexpr std::string_view kHostMemory =
    "Lower the batch size, the workers on each node or the DataLoader's workers, or ask for more memory.";
constexpr std::string_view kBadGpu = "This GPU is faulty. Take its node out of service and start again.";
constexpr std::string_view kSmallShm =
    "DataLoader workers pass batches through /dev/shm. Enlarge it (docker run --shm-size), or use fewer.";
constexpr std::string_view kLoader =
    "A DataLoader process died. Run once with num_workers=0 to see its error in the rank itself.";
constexpr std::string_view kNccl = "Run with NCCL_DEBUG=INFO, and read NCCL's first warning on this rank.";
constexpr std::string_view kInterpreter =
    "Activate the environment that has it, or name that interpreter in PYTHON_EXEC.";
constexpr std::string_view kTornFile =
    "That checkpoint is not whole, as when its writer was stopped, and no restart mends it. Move it away.";
constexpr std::string_view kSameModel = "Every rank must build the same model before it is wrapped in DDP.";

// Where a text matches several rows, the first wins: NCCL's watchdog wraps CUDA errors in a victim's words.
constexpr auto kSignatures = std::to_array<Signature>({
    {kOutOfMemory, "CUDA out of memory", kGpuMemory},
    {kOutOfMemory, "HIP out of memory", kGpuMemory},
    {kOutOfMemory, "CUDA error: out of memory", kGpuMemory},
    {kOutOfMemory, "Cuda failure*out of memory", kGpuMemory},
    {kOutOfMemory, "CUBLAS_STATUS_ALLOC_FAILED", kGpuMemory},
    {kOutOfMemory, "DefaultCPUAllocator: *memory", kHostMemory},
    {kOutOfMemory, "std::bad_alloc", kHostMemory},
    {kOutOfMemory, "MemoryError", kHostMemory},
    {kOutOfMemory, "killed due to the node running low on memory", kHostMemory},
    {kDeviceFault, "uncorrectable ECC error", kBadGpu},
    {kDeviceFault, "uncorrectable NVLink error", kBadGpu},
    {kDeviceFault, "fallen off the bus", kBadGpu},
    {kDeviceFault, "device-side assert triggered",
     "An index or a label is out of range. CUDA_LAUNCH_BLOCKING=1 shows the line."},
    {kDeviceFault, "invalid device ordinal", "There are more workers on this node than visible GPUs."},
    {kDeviceFault, "Duplicate GPU detected",
     "Give each rank its own GPU: torch.cuda.set_device(LOCAL_RANK)."},
    {kDeviceFault, "CUDA error: ",
     "CUDA reports errors late. CUDA_LAUNCH_BLOCKING=1 shows the line; an Xid line points at the GPU."},
    {kDeviceFault, "watchdog got stuck for",
     "A CUDA call, or a thread that holds the GIL, hangs on this rank."},
    {kSharedMemory, "DataLoader worker*killed by signal: Bus error", kSmallShm},
    {kSharedMemory, "insufficient shared memory", kSmallShm},
    {kSharedMemory, "unable to write to file </torch_", kSmallShm},
    {kSharedMemory, "unable to allocate shared memory", kSmallShm},
    {kSharedMemory, "Error while creating shared memory segment", kSmallShm},
    {kTerminated, "DataLoader worker*killed by signal: Terminated"},
    {kTerminated, "SignalException: *got signal: 15"},
    {kTerminated, "SIGTERMException"},
    {kLoaderKilled, "DataLoader worker*killed by signal", kLoader},
    {kLoaderKilled, "DataLoader worker*exited unexpectedly", kLoader},
    {kMismatch, "op.preamble.length <= op.nbytes"},
    {kMismatch, "Detected mismatch between collectives on ranks"},
    {kCannotStart, "python*: can't open file",
     "Check the script's path, which is relative to the current folder."},
    {kCannotStart, "python*: No module named ", kInterpreter},
    {kCannotStart, "python*: Error while finding module specification", kInterpreter},
    {kCannotStart, ": bad interpreter", "Correct the script's #! line, and save it with Unix line ends."},
    {kCannotStart, "/usr/bin/env: *No such file or directory", "Correct the script's #! line, or PATH."},
    {kCannotStart, "error while loading shared libraries", "Add that library's folder to LD_LIBRARY_PATH."},
    {kOwnError, "ModuleNotFoundError", kInterpreter},
    {kOwnError, "ddress already in use",
     "Another process has that port. Use the MASTER_PORT that dtrain sets."},
    {kOwnError, "No space left on device", "Free some space there, or write to another disk."},
    {kOwnError, "PytorchStreamReader failed reading zip archive", kTornFile},
    {kOwnError, "Error while deserializing header", kTornFile},
    {kOwnError, "pickle data was truncated", kTornFile},
    {kOwnError, "Can't find a valid checkpoint at", kTornFile},
    {kOwnError, "Too many open files", "Raise the limit with ulimit -n."},
    {kOwnError, "Expected to have finished reduction in the prior iteration",
     "Some parameters got no gradient. Freeze them, or give DDP find_unused_parameters=True."},
    {kOwnError, "appears not to match sizes of the same param", kSameModel},
    {kOwnError, "DDP expects same model across all ranks", kSameModel},
    {kOwnError, "unrecognized arguments: --local", "Read the LOCAL_RANK variable in place of that argument."},
    {kNoStore, "The client socket has timed out after*while trying to connect to"},
    {kNoStore, "The client socket has failed to connect to any network address"},
    {kNoStore, "TCP client failed to connect/validate"},
    {kTimedOut, "Rank # failed to pass monitoredBarrier"},
    {kTimedOut, " failed to pass monitoredBarrier"},
    {kTimedOut, "Timed out waiting *ms for * operation to complete"},
    {kTimedOut, "Application timeout caused pair closure"},
    {kTimedOut, "wait timeout after *ms, keys: /default_pg/0//cpu//0/#"},
    {kTimedOut, "wait timeout after *ms, keys"},
    {kTimedOut, "barrier timeout after *ms, key"},
    {kTimedOut, "Timed out after * seconds waiting for clients"},
    {kTimedOut, "Timed out initializing process group in store based barrier"},
    {kTimedOut, "Error: Socket Timeout"},
    {kTimedOut, "Watchdog caught collective operation timeout"},
    {kTimedOut, "timed out in blocking wait"},
    {kTimedOut, "NCCL operation timed out"},
    {kTimedOut, "Aborting process on rank * due to timeout"},
    {kTimedOut, "Received a dump signal due to a collective timeout from"},
    {kTimedOut, "Observed flight recorder dump signal from another rank"},
    {kTimedOut, "is setting up NCCL communicator and retr"},
    {kTimedOut, "gloo/transport*] Read timeout"},
    {kTimedOut, "gloo/transport*] Write timeout"},
    {kLostPeer, "Connection closed by peer"},
    {kLostPeer, "Read error [*]:*Connection reset by peer"},
    {kLostPeer, "gloo/transport*Connection reset by peer"},
    {kLostPeer, "gloo/transport*Broken pipe"},
    {kLostPeer, "gloo/transport*Socket*closed"},
    {kLostPeer, "gloo/transport*Connection refused"},
    {kLostPeer, "Gloo connectFullMesh failed"},
    {kLostPeer, "successfully reached monitoredBarrier, but received errors"},
    {kLostPeer, "DistNetworkError: *Failed to recv"},
    {kLostPeer, "DistNetworkError: *Connection reset by peer"},
    {kLostPeer, "DistNetworkError: *Broken pipe"},
    {kLostPeer, "remote process exited or there was a network error"},
    {kLostPeer, "ncclRemoteError"},
    {kLostPeer, "Connection closed by remote peer"},
    {kLostPeer, "remote error detected from rank"},
    {kLostPeer, "NCCL communicator was aborted"},
    {kDeviceFault, "ncclUnhandledCudaError", kNccl},
    {kDeviceFault, "ncclSystemError", kNccl},
    {kDeviceFault, "ncclInternalError", kNccl},
    {kDeviceFault, "ncclInvalidUsage", kNccl},
    {kDeviceFault, "ncclInvalidArgument", kNccl},
    {kDeviceFault, "NCCL error in", kNccl},
    {kTimedOut, "Some NCCL operations have failed or timed out"},
});

static_assert(std::ranges::all_of(kSignatures, PatternSet::searchable, &Signature::pattern));

}  // namespace

Match recognise(std::string_view text) {
  static const PatternSet patterns(kSignatures);
  const auto found = patterns.find(text);
  if (!found) return {};
  const Signature& signature = kSignatures[found->index];
  return {.meaning = signature.meaning, .hint = signature.hint, .line = found->line, .rank = found->number};
}

std::string_view hint_for(Situation situation) {
  switch (situation) {
    case Situation::kOomKilled:
      return kHostMemory;
    case Situation::kKilledFromOutside:
      return "A person, a scheduler or the OOM killer sends SIGKILL. Their logs, or dmesg, say which.";
    case Situation::kCrash:
      return "Native code crashed: suspect an extension, or libraries built for different versions.";
    case Situation::kBusError:
      return "A mapped file was cut short, or /dev/shm is full (docker run --shm-size enlarges it).";
    case Situation::kIllegalInstruction:
      return "A library was built for a newer CPU than this node has.";
    case Situation::kNoHandler:
      return "The program had no handler for that signal. Give it one, or do not send it (sbatch --signal).";
    case Situation::kEarlyExit:
      return "Every rank must run the same collectives. Uneven data or an early return is the usual cause.";
    case Situation::kHang:
      return "If that work is meant to take so long, raise init_process_group's timeout, and any "
             "--hang-timeout.";
    case Situation::kStall:
      return "Suspect a mount, a store or a lock that the ranks share. If that work is meant to take so "
             "long, "
             "raise any --stall-timeout.";
    case Situation::kSlowLoader:
      return "Look at what that line reads, or whether it can loop. DataLoader's timeout= turns this into an "
             "error.";
    case Situation::kThreadDied:
      return "Python only prints a thread's exception. Pass it on to the main thread.";
    case Situation::kHeldUp:
      return "A thread kept it from exiting. Stop that thread first, or make it a daemon.";
    case Situation::kDebugger:
      return "It is at a debugger's prompt, and waits for a command on stdin.";
    case Situation::kSkippedGroup:
      return "Every rank must call new_group, in the same order, also for a group that it is not in.";
    case Situation::kWrongInterpreter:
      return kInterpreter;
    case Situation::kSuspended:
      return "A debugger or SIGSTOP suspended the process. SIGCONT resumes it.";
    case Situation::kSameCollective:
      return "No rank is behind, so suspect the network or a GPU. NCCL_DEBUG=INFO and dmesg say more.";
    case Situation::kMismatch:
      return "Every rank must call the same collectives in the same order, with the same shapes and types.";
    case Situation::kCollectiveInHandler:
      return "A collective in an except or finally block waits for ranks that never raised. Leave it out.";
    case Situation::kUnmatchedMessages:
      return "Each recv needs its send, and both sides must call them in the same order.";
    case Situation::kWrongPort:
      return "Do not set MASTER_PORT in the script. To choose the port, pass --master-port to dtrain.";
    case Situation::kPreempted:
      return "A scheduler sends SIGTERM at a time limit, on preemption and on cancellation.";
    case Situation::kNodeLost:
      return "Look at that host's system log and its network.";
    case Situation::kHardware:
      return "Have that host checked before it runs another job. nvidia-smi -q and dmesg say more.";
    case Situation::kOnlyVictims:
      return "These messages are the effects of a failure elsewhere: look at the ranks that they do not "
             "name and, on several nodes, at the network.";
  }
  return "";
}

}  // namespace dtrain::report
