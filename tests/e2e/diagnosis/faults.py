"""The matrix of injected faults. A fault is the same command line under dtrain and under torchrun."""

import contextlib
import os
import re
import signal
import socket
from dataclasses import dataclass
from pathlib import Path

from harness import DTRAIN, ENGINE, ROOT, eventually

WORKERS = Path(__file__).parent / "workers"
ENGINE_JOB = [ROOT / "configs/fashion-mnist.yaml", "output=out", "train.epochs=10000", "train.log_every=1"]


@dataclass(frozen=True)
class Fault:
    worker: str
    name: str
    world_size: int
    blamed: tuple[int, ...]
    kind: str
    message: str  # A regular expression.
    stack: str = ""  # Must be in the cause's traceback.

    def __str__(self):
        return f"{self.worker}-{self.name}"


def ranks(count):
    return tuple(range(count))


FAULTS = [
    Fault("python", "exception", 8, (5,), "exception", "ValueError: corrupt shard 17", "read_shard"),
    Fault("python", "slow-exit", 3, (2,), "exception", "ValueError: corrupt shard 17", "read_shard"),
    Fault("python", "import", 2, (1,), "exception", "No module named 'a_module"),
    Fault("python", "caught", 2, (1,), "exception", "ValueError: corrupt shard 17", "read_shard"),
    Fault("python", "caught-briefly", 2, (0,), "exception", "ValueError: corrupt shard 17", "read_shard"),
    Fault("python", "everyone", 3, ranks(3), "exception", "batch size must be positive", "in step"),
    Fault("python", "exit-code", 2, (1,), "exit-code", r"exit ?code\W+7"),
    Fault("python", "segfault", 3, (1,), "signal", "SIGSEGV", "string_at"),
    Fault("python", "abort", 2, (0,), "signal", "SIGABRT", "in step"),
    Fault("python", "bus-error", 2, (1,), "signal", "SIGBUS", "touch_truncated_mapping"),
    Fault("python", "kill", 3, (2,), "signal", "SIGKILL"),
    Fault("python", "loader", 2, (1,), "exception", "DataLoader worker"),
    Fault("python", "gpu-memory", 2, (1,), "out-of-memory", "CUDA out of memory", "exhaust_gpu"),
    Fault("python", "early-exit", 3, (1,), "early-exit", "rank 1 exited with code 0"),
    Fault("python", "hang", 3, (2,), "hang", "waited in all_reduce .* for rank 2", "prepare_data"),
    Fault("python", "gil", 2, (0,), "hang", "waited in all_reduce .* for rank 0", "hold_the_gil"),
    Fault("python", "suspend", 2, (1,), "hang", "rank 1, which is suspended"),
    Fault("python", "late", 2, (1,), "hang", "for rank 1"),
    Fault("python", "other-collective", 3, (1,), "collective-mismatch", "all_reduce.*broadcast"),
    Fault("python", "larger", 3, (1,), "collective-mismatch", r"Float\[1000\].*Float\[2000\]"),
    Fault("python", "smaller", 3, (2,), "collective-mismatch", r"Float\[1000\].*(smaller|\[500\])"),
    Fault("python", "port", 2, ranks(2), "start-failed", "MASTER_PORT"),
    Fault("nccl", "ecc", 8, (6,), "signal", "uncorrectable ECC error"),
    Fault("nccl", "hang", 3, (1,), "hang", "waited in ALLREDUCE .* for rank 1"),
    Fault("nccl", "mismatch", 8, (3,), "collective-mismatch", "ALLREDUCE.*BROADCAST"),
    Fault("nccl", "network", 3, (), "hang", "no rank is missing"),
    Fault("shell", "exit-code", 8, (7,), "exit-code", "cannot mount /data"),
    Fault("shell", "kill", 3, (0,), "signal", "SIGKILL"),
    Fault("shell", "wrapped-crash", 2, (1,), "signal", "SIGSEGV", "string_at"),
    Fault("engine", "SIGSEGV", 2, (1,), "signal", "SIGSEGV", "#0 "),
    Fault("engine", "SIGKILL", 3, (0,), "signal", "SIGKILL"),
    Fault("engine", "SIGSTOP", 3, (2,), "hang", "rank 2, which is suspended"),
]


def descendants(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It may end meanwhile.
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, children.read_text().split()):
                yield child
                yield from descendants(child)


def engine_pid(launcher, rank):
    for pid in descendants(launcher):
        with contextlib.suppress(OSError):  # Another child may have ended.
            environment = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
            if b"RANK=%d" % rank in environment and Path(f"/proc/{pid}/exe").samefile(ENGINE):
                return pid
    raise LookupError(f"rank {rank} is not running")


def arguments(fault, launcher):
    culprit = fault.blamed[0] if fault.blamed else -1
    if fault.worker == "engine":
        timeout = ["parallel.process_group.timeout_seconds=5"] if fault.name == "SIGSTOP" else []
        return ([] if launcher == DTRAIN else ["--no-python", ENGINE]) + ENGINE_JOB + timeout
    if fault.worker == "shell":
        return ["--no-python", WORKERS / "job.sh", fault.name, culprit]
    return [WORKERS / ("train.py" if fault.worker == "python" else "replay_nccl.py"), fault.name, culprit]


def provoke(box, fault, launcher=DTRAIN):
    """Runs the job into its fault, and returns what the launcher and the workers printed."""
    with socket.socket() as unused:  # Bound, so that no other test listens there.
        unused.bind(("127.0.0.1", 0))
        words = ["launch"] * (launcher == DTRAIN) + ["--nproc-per-node", fault.world_size]
        environment = {"UNUSED_PORT": unused.getsockname()[1]}
        job = box.start(*words, *arguments(fault, launcher), program=launcher, env=environment)
        if fault.worker == "engine":
            metrics = box.folder / "out/metrics.jsonl"
            eventually(lambda: job.process.poll() or metrics.exists() and metrics.read_text(), "a step")
            os.kill(engine_pid(job.pid, fault.blamed[0]), signal.Signals[fault.name])
        assert job.wait() != 0, job.output
    return job.output


def mistakes(fault, report):
    """What is wrong in dtrain's report of the fault."""
    cause = report["attempts"][0]["root_cause"] or {}
    checks = {
        "ranks": tuple(cause.get("ranks", [None])) == fault.blamed,
        "kind": cause.get("kind") == fault.kind,
        "message": re.search(fault.message, cause.get("message", "")),
        "stack": fault.stack in cause.get("traceback", ""),
        "other causes": not report["attempts"][0]["other_causes"],
    }
    return [name for name, right in checks.items() if not right]
