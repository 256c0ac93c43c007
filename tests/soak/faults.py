"""Random faults on two-node jobs. Each must be survived and rightly blamed, and must leave nothing behind."""

import contextlib
import itertools
import os
import random
import resource
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from diagnosis.faults import descendants
from harness import Sandbox, alive, eventually
from nodes import Cluster, EngineJob

WORKER = """
    import os, pathlib, signal, subprocess, sys, time
    def fail(*_):
        raise ValueError("injected")
    signal.signal(signal.SIGUSR1, lambda *_: print("x" * 1000))
    signal.signal(signal.SIGUSR2, fail)
    if sys.argv[1:]:
        import torch, torch.distributed as dist
        import dtrain
        dist.init_process_group("gloo")
        kept = {"steps": torch.zeros(8 << 20)}
        state = dtrain.State(kept=kept)
        assert (kept["steps"] == state.step).all() and state.step >= int(os.environ["DTRAIN_ATTEMPT"])
        kept["steps"] += 1
        state.commit(force=True)
    # A node whose workers fail twice without any progress would be turned away as broken.
    sys.modules["_dtrain_probe"].worker_channel.send("progress", step=1)
    loader = subprocess.Popen(["sleep", "1000"], start_new_session=True)
    pathlib.Path(__file__).with_name(f"up-{os.getpid()}").write_text(str(loader.pid))
    while True:
        if sys.argv[1:]:
            dist.all_reduce(torch.ones(1))
            kept["steps"] += 1
            state.commit()
        time.sleep(0.05)
"""


class Soak:
    """Node 0 hosts the coordinator throughout, so that its memory and descriptors can be watched."""

    def __init__(self, folder, kind, dice):
        self.kind, self.dice, self.box, self.cluster = kind, dice, Sandbox(folder), Cluster(folder)
        self.engine = EngineJob(self.box) if kind == "engine" else None
        script = [self.box.write("worker.py", WORKER), *(["torch"] if kind == "PyTorch" else [])]
        self.program = [*self.engine.arguments, "checkpoint.every_steps=20"] if self.engine else script
        self.pids, self.attempt, self.workers = set(), -1, []
        self.nodes = [self.join(is_host=True), self.join()]
        self.settle()

    def join(self, is_host=False):
        flags = ("--max-restarts", 100000, "--restart-backoff", 0, "--rdzv-conf", f"is_host={is_host}")
        workers = 2 if self.kind == "Python" else 1
        return self.cluster.dynamic(2, "--nproc-per-node", workers, *flags, program=self.program)

    def settle(self):
        """Waits until a later attempt than the last is under way."""

        def under_way():
            if self.nodes[0].box.run("status").returncode != 0:
                assert self.nodes[0].job.process.poll() is None, self.nodes[0].job.output[-3000:]
                return None
            status = self.nodes[0].box.status()
            up = [
                each.get("step") if self.engine else (self.box.folder / f"up-{each['pid']}").exists()
                for each in status["workers"]
            ]
            return (
                status["state"] == "running"
                and status["attempt"] > self.attempt
                and up
                and all(up)
                and status
            )

        status = eventually(under_way, "the next attempt")
        assert status["attempt"] == self.attempt + 1, (
            f"an attempt too many:\n{self.nodes[0].job.output[-3000:]}"
        )
        self.attempt, self.workers = status["attempt"], status["workers"]
        self.pids |= {each["pid"] for each in self.workers}

    def expect(self, kind, ranks):
        ended = self.attempt
        self.settle()
        attempts = eventually(
            lambda: [
                each
                for each in self.nodes[0].box.report()["attempts"]
                if each["attempt"] == ended and each["root_cause"]
            ]
        )
        cause = attempts[0]["root_cause"]
        assert (cause["kind"], cause["ranks"]) == (kind, ranks), cause

    def far_ranks(self):
        return [each["rank"] for each in self.workers if each["node_rank"] == 1]

    def kill_worker(self):
        worker = self.dice.choice(self.workers)
        os.kill(worker["pid"], self.dice.choice([signal.SIGKILL, signal.SIGSEGV]))
        self.expect("signal", [worker["rank"]])

    def raise_exception(self):
        worker = self.dice.choice(self.workers)
        os.kill(worker["pid"], signal.SIGUSR2)
        self.expect("exception", [worker["rank"]])

    def lose_node(self):
        self.replace_far_node(signal.SIGKILL, "node-lost")

    def preempt_node(self):
        self.replace_far_node(signal.SIGTERM, "preempted")

    def replace_far_node(self, number, kind):
        spare = self.join()
        spare.expect("waits as a spare")
        self.nodes[1].signal(number)
        self.nodes[1].wait()
        self.nodes[1] = spare
        self.expect(kind, self.far_ranks())

    def join_and_leave(self):
        spare = self.join()
        spare.expect("waits as a spare")
        spare.signal(self.dice.choice([signal.SIGINT, signal.SIGKILL]))
        spare.wait()

    def stop_and_continue(self):
        pid = self.dice.choice([each["pid"] for each in self.workers] + [self.nodes[1].job.pid])
        os.kill(pid, signal.SIGSTOP)
        self.nodes[0].box.report()
        os.kill(pid, signal.SIGCONT)

    def signal_launcher(self):
        self.dice.choice(self.nodes).signal(
            self.dice.choice([signal.SIGUSR1, signal.SIGWINCH, signal.SIGPIPE])
        )

    def fill_disk(self):
        """A limit of 0 on file size fails each of the launcher's writes, as a full disk does."""
        launcher = self.nodes[0].job.pid
        resource.prlimit(launcher, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        self.nodes[0].signal(signal.SIGUSR1)
        self.nodes[0].box.status("--stacks")
        for pid in itertools.chain(
            [launcher], descendants(launcher)
        ):  # A spare may have inherited the limit.
            with contextlib.suppress(ProcessLookupError):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))

    def footprint(self):
        proc = Path(f"/proc/{self.nodes[0].job.pid}")
        memory = next(line for line in (proc / "status").read_text().splitlines() if "RssAnon" in line)
        return int(memory.split()[1]) / 1024, len(list((proc / "fd").iterdir()))

    def run(self, count):
        faults = [
            self.kill_worker,
            self.lose_node,
            self.preempt_node,
            self.join_and_leave,
            self.stop_and_continue,
            self.signal_launcher,
            self.fill_disk,
        ]
        faults += [self.kill_worker if self.engine else self.raise_exception]
        done, marks = Counter(), []
        for number in range(1, count + 1):
            fault = self.dice.choice(faults)
            fault()
            done[fault.__name__] += 1
            if number in (count // 2, count):
                marks.append(self.footprint())
        self.nodes[0].box.run("stop", "--all-nodes", status=0)
        assert [node.wait() for node in self.nodes] == [143, 143]
        (memory_before, files_before), (memory, files) = marks
        print(f"{self.kind}: {count} faults, {self.attempt + 1} attempts, {dict(done)}")
        print(
            f"  half-way and at the end: {memory_before:.1f} and {memory:.1f} MiB, {files_before} and {files} descriptors",
            flush=True,
        )
        assert memory < memory_before + 3 and files <= files_before + 16  # Spares hold some, and come and go.
        assert self.nodes[0].box.report()["attempts"][-1]["attempt"] == self.attempt
        loaders = {int(path.read_text() or 0) for path in self.box.folder.glob("up-*")}
        eventually(lambda: not any(map(alive, self.pids | loaders)), "every process to end")
        if self.engine:
            self.engine.check_each_step_once()
            assert self.engine.checkpoints()


def shared_mebibytes():
    return next(
        int(line.split()[1]) >> 10
        for line in Path("/proc/meminfo").read_text().splitlines()
        if "Shmem:" in line
    )


def main(faults=1000, seed=0):
    dice = random.Random(seed)
    shared_memory, shared_before = set(os.listdir("/dev/shm")), shared_mebibytes()
    for kind, share in (("Python", 0.65), ("PyTorch", 0.1), ("engine", 0.25)):
        with tempfile.TemporaryDirectory() as folder:
            soak = Soak(Path(folder), kind, dice)
            try:
                soak.run(max(2, round(faults * share)))
            finally:
                soak.cluster.close()
    # LLVM's OpenMP leaves a file of 1 KiB for each process that does not exit through it.
    assert all(name.startswith("__KMP_") for name in set(os.listdir("/dev/shm")) - shared_memory)
    assert shared_mebibytes() < shared_before + 16, "half of one kept copy"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
