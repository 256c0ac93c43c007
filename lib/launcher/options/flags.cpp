#include "dtrain/launcher/options/flags.hpp"

#include <array>
#include <vector>

namespace dtrain::options {
namespace {

constexpr auto kTorchrun = Flag::Origin::kTorchrun;
constexpr auto kNoPet = Flag::Origin::kTorchrunNoPet;
constexpr auto kDtrain = Flag::Origin::kDtrain;
constexpr auto kDeepSpeed = Flag::Origin::kDeepSpeed;
constexpr auto kAccelerate = Flag::Origin::kAccelerate;

constexpr std::string_view kWorkers = "Workers";
constexpr std::string_view kFailures = "Failures";
constexpr std::string_view kNodes = "Several nodes";
constexpr std::string_view kSsh = "Starting nodes through SSH";
constexpr std::string_view kOutput = "Output";
constexpr std::string_view kWatching = "Watching the job";
constexpr std::string_view kFromAccelerate = "In place of `accelerate launch`";
constexpr std::string_view kFromDeepSpeed = "In place of `deepspeed`";
constexpr std::string_view kOther = "Other";

constexpr auto kFlags = std::to_array<Flag>({
    {"nproc-per-node", "N", kWorkers, "Workers on this node: a number, gpu, cpu or auto (1)"},
    {"module", "", kWorkers, "The program is a Python module, as with python -m", kTorchrun, 'm'},
    {"no-python", "", kWorkers, "The program is an executable"},
    {"run-path", "", kWorkers, "Run the script through runpy.run_path"},
    {"role", "NAME", kWorkers, "The workers' ROLE_NAME (default)"},
    {"local-rank-arg", "dash|underscore", kWorkers,
     "Pass --local-rank=N or --local_rank=N as the first argument", kDtrain},
    {"virtual-local-rank", "", kWorkers, "Show each worker one GPU, with LOCAL_RANK=0"},
    {"numa-binding", "node|socket|exclusive|core-complex", kWorkers,
     "Bind each worker to the CPUs near its GPU", kNoPet},

    {"max-restarts", "N", kFailures, "How often the job may restart after a failure (0)"},
    {"shutdown-timeout", "SECONDS", kFailures, "How long stopping workers have before SIGKILL (30)"},
    {"signals-to-handle", "LIST", kFailures, "Signals that stop the job (SIGTERM,SIGINT,SIGHUP,SIGQUIT)"},
    {"hang-warning", "SECONDS", kFailures, "Say who waits for whom after this long; 0 never does (60)",
     kDtrain},
    {"hang-timeout", "SECONDS", kFailures, "End the attempt when ranks have waited this long for another",
     kDtrain},
    {"stall-timeout", "SECONDS", kFailures,
     "End the attempt when no rank has stepped, communicated or printed", kDtrain},
    {"health-check", "COMMAND", kFailures, "A shell command that must succeed before each attempt", kDtrain},
    {"restart-backoff", "SECONDS", kFailures, "The longest wait between attempts that make no progress (30)",
     kDtrain},
    {"no-warm-spares", "", kFailures, "Keep no spare workers loaded for a restart", kDtrain},
    {"no-probe", "", kFailures, "Do not attach to Python workers for exceptions and stacks", kDtrain},

    {"nnodes", "N", kNodes, "Nodes in the job: a number, or MIN:MAX (1)"},
    {"node-rank", "N", kNodes, "This node's place among them"},
    {"master-addr", "HOST", kNodes, "Static backend: the address of node 0 (127.0.0.1)"},
    {"master-port", "PORT", kNodes, "Static backend: its port (29500; a free one for one node)"},
    {"rdzv-backend", "NAME", kNodes, "How nodes meet: static, c10d or etcd (static)"},
    {"rdzv-endpoint", "HOST:PORT", kNodes, "Where they meet; etcd takes a list"},
    {"rdzv-id", "ID", kNodes, "The job's name, the same on all nodes (none)"},
    {"rdzv-conf", "KEY=VALUE,...", kNodes, "Such as join_timeout=600,last_call_timeout=30"},
    {"standalone", "", kNodes, "A job of one node on a free port, whatever other flags say"},
    {"open-store", "", kNodes, "Let the host's other users reach the store of a job of one node", kDtrain},
    {"local-addr", "HOST", kNodes, "The address by which other nodes reach this one"},

    {"hosts", "HOST:SLOTS,...", kSsh, "Start a launcher on each of these hosts", kDtrain},
    {"hostfile", "FILE", kSsh, "The same, from lines of `name slots=N`", kDtrain, 'H'},
    {"export", "NAME,...", kSsh, "Environment variables to pass to the hosts", kDtrain},
    {"ssh-command", "COMMAND", kSsh, "How to reach a host (ssh)", kDtrain},
    {"remote-dtrain", "PATH", kSsh, "dtrain on the hosts (this program's path, else their PATH)", kDtrain},

    {"log-dir", "FOLDER", kOutput, "Record the run here, uncut; /dev/null records nothing"},
    {"redirects", "STREAMS", kOutput, "Send streams to files only: 1 stdout, 2 stderr, 3 both, or 0:1,1:3",
     kTorchrun, 'r'},
    {"tee", "STREAMS", kOutput, "Send streams to files, and with a prefix to the console", kTorchrun, 't'},
    {"log-line-prefix-template", "TEXT", kOutput,
     "That prefix, with ${role_name} ${local_rank} ${rank} ${hostname}"},
    {"local-ranks-filter", "LIST", kOutput, "Show only these local ranks on the console"},
    {"duplicate-stdout-filters", "LIST", kOutput,
     "Copy teed stdout lines that hold any of these to one file"},
    {"duplicate-stderr-filters", "LIST", kOutput, "The same for stderr"},
    {"event-log-handler", "null|console", kOutput,
     "With console, print each attempt's start and end as JSON"},
    {"report", "FILE", kOutput, "Keep a copy of the report here", kDtrain},

    {"name", "NAME", kWatching, "Names the run, for status, logs and the other commands", kDtrain},
    {"detach", "", kWatching, "Return once the job has started, and leave it running", kDtrain},
    {"on-event", "COMMAND", kWatching, "A shell command that gets each failure, warning and the end as JSON",
     kDtrain},
    {"metrics-port", "PORT", kWatching, "Serve Prometheus metrics on this port", kDtrain},

    {"config-file", "FILE", kFromAccelerate, "Accelerate's configuration; `default` is the saved one",
     kAccelerate},
    {"num-processes", "N", kFromAccelerate, "Workers on all machines", kAccelerate},
    {"num-machines", "N", kFromAccelerate, "With --machine-rank, --main-process-ip and --main-process-port",
     kAccelerate},
    {"mixed-precision", "TYPE", kFromAccelerate,
     "And all of Accelerate's other flags, such as --multi-gpu and --fsdp-*", kAccelerate},
    {"quiet", "", "", "", kAccelerate, 'q'},

    {"num-gpus", "N", kFromDeepSpeed, "Workers on each host. Any of these flags also passes --local_rank=N",
     kDeepSpeed},
    {"num-nodes", "N", kFromDeepSpeed, "Use the first N hosts of the --hostfile", kDeepSpeed},
    {"include", "HOST:0,1@...", kFromDeepSpeed, "Use only these hosts and GPUs", kDeepSpeed, 'i'},
    {"exclude", "HOST:0,1@...", kFromDeepSpeed, "Leave these out", kDeepSpeed, 'e'},
    {"no-local-rank", "", kFromDeepSpeed, "Do not pass --local_rank=N", kDeepSpeed},
    {"no-ssh", "", kFromDeepSpeed, "Start only the host at --node-rank in the --hostfile", kDeepSpeed},

    {"exit-barrier-timeout", "SECONDS", kOther, "Accepted; a node that has finished waits until the job has"},
    {"monitor-interval", "SECONDS", kOther, "Accepted; dtrain learns of an exit at once"},
    {"start-method", "spawn|fork|forkserver", kOther, "Accepted; every worker is a new process"},
    {"logs-specs", "NAME", kOther, "Only `default`: dtrain loads no Python plug-ins", kNoPet},
    {"print-completion", "bash|zsh|tcsh", kOther, "Print a completion script", kNoPet},
    {"help", "", kOther, "Print this help", kNoPet, 'h'},
    {"attached", "", "", "Take orders from the dtrain that started this one through SSH", kDtrain},
    {"plain-process", "", "", "Set no LOCAL_RANK for a job's only worker, as Accelerate does not", kDtrain},
    {"deepspeed-variables", "", "", "Also set LOCAL_SIZE, CROSS_RANK and CROSS_SIZE", kDtrain},
});

/// The rest of Accelerate's flags. Only it knows their meaning.
constexpr auto kAccelerateSwitches = std::to_array<std::string_view>(
    {"cpu", "debug", "downcast-bf16", "dynamo-use-*", "enable-cpu-affinity", "fp8-use-autocast-during-eval",
     "multi-gpu", "no-tpu-cluster", "same-network", "tpu", "tpu-*", "use-deepspeed", "use-fsdp",
     "use-megatron-lm", "use-parallelism-config"});
constexpr auto kAccelerateValues = std::to_array<std::string_view>(
    {"aws-*", "deepspeed-*", "dynamo-*", "env", "fp8-*", "fsdp-*", "gpu-ids", "gradient-*", "machine-rank",
     "main-*", "megatron-lm-*", "mpirun-*", "num-cpu-threads-per-process", "offload-*",
     "parallelism-config-*", "vm", "zero-stage", "zero3-*"});

}  // namespace

std::span<const Flag> launch_flags() {
  static const std::vector<Flag> kAll = [] {
    std::vector<Flag> all(std::from_range, kFlags);
    for (const std::string_view name : kAccelerateSwitches) {
      all.push_back({.name = name, .origin = kAccelerate});
    }
    for (const std::string_view name : kAccelerateValues) {
      all.push_back({.name = name, .value = "VALUE", .origin = kAccelerate});
    }
    return all;
  }();
  return kAll;
}

}  // namespace dtrain::options
