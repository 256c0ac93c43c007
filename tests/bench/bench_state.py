"""What a failure costs a Python job, beside the peers.

usage: bench_state.py [restart] [pause] [loss] [gpu]
`loss` includes ft_launcher, DLRover and torchft when scripts/recovery-peers runs it.
"""

import contextlib
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import DTRAIN, TORCHRUN, Sandbox, alternate, compare, free_port, has_gpu, show

SCRIPTS = Path(__file__).with_name("scripts")
PEERS = os.environ.get("RECOVERY_PEERS")
KILL_SECONDS = 20
KILLS = 3
# A store for each attempt, without which torchrun's restarts of an unmodified script fail.
FRESH_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}


def start(box, launcher, *program, workers=2, env=None):
    command = [DTRAIN, "launch"] if launcher == DTRAIN else [launcher, "--standalone"]
    flags = ("--nproc_per_node", workers, "--max_restarts", 99)
    return box.start(*command[1:], *flags, *program, program=command[0], env=FRESH_STORE | (env or {}))


def stop(*jobs):
    for job in jobs:
        job.process.terminate()
    for job in jobs:
        # DLRover ignores the signal if it comes during a restart.
        while job.process.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.process.wait(20)
            job.process.terminate()


def restart(box):
    def timed(launcher, framework):
        job = start(
            box,
            launcher,
            SCRIPTS / "frameworks.py",
            framework,
            env={"LOGLEVEL": "DEBUG"} if launcher == DTRAIN else None,
        )
        delays = []
        for count in range(1, 4):
            pid, _ = job.expect(r"stepped (\d+) (\S+)", count)[-1]
            if launcher == DTRAIN:
                job.expect("the spares are ready", count)
            time.sleep(random.uniform(0.5, 1))
            killed = time.monotonic()
            os.kill(int(pid), signal.SIGKILL)
            delays.append(float(job.expect(r"stepped (\d+) (\S+)", count + 1)[-1][1]) - killed)
        stop(job)
        return 1000 * statistics.median(delays)

    for framework in ("trainer", "lightning", "accelerate"):
        contenders = (lambda each=each, name=framework: timed(each, name) for each in (DTRAIN, TORCHRUN))
        compare(
            f"Worker killed to next step: {framework}", *alternate(*contenders, rounds=1), "ms", "torchrun"
        )


def pause(box, device="cpu", workers=2):
    for shape in ((4, 256), (6, 832)):
        output = box.launch("--nproc-per-node", workers, SCRIPTS / "pauses.py", *shape, device).stdout
        size, ours, *peers = map(float, re.search(r"pauses (.*)", output)[1].split())
        for name, peer in zip(("torch.save", "async_save"), peers, strict=True):
            compare(f"The pause for {size:.0f} MiB", ours, peer, "ms", name)


def gpu(box):
    if has_gpu():
        pause(box, "cuda", workers=1)


def start_torchft(box, *program):
    address = f"127.0.0.1:{free_port()}"
    options = (
        "--bind",
        address,
        "--min_replicas",
        1,
        "--join_timeout_ms",
        100,
        "--quorum_tick_ms",
        10,
        "--heartbeat_timeout_ms",
        500,
    )
    lighthouse = box.start(*options, program=f"{PEERS}/torchft_lighthouse")
    env = {"TORCHFT_LIGHTHOUSE": f"http://{address}", "OMP_NUM_THREADS": 1} | dict.fromkeys(FRESH_STORE)
    return [
        lighthouse,
        *(start(box, f"{PEERS}/torchrun", *program, workers=1, env=env | {"REPLICA": each}) for each in "ab"),
    ]


def steps_a_second(launcher, way, mebibytes, kills):
    """Net of what had to be done again, over whole periods that each hold one kill.

    One more kill comes before them: the peers are told how often kills come, and dtrain learns it.
    """
    with tempfile.TemporaryDirectory() as folder:
        box = Sandbox(Path(folder))
        program = (SCRIPTS / "keeping.py", way, mebibytes, KILL_SECONDS)
        jobs = start_torchft(box, *program) if way == "torchft" else [start(box, launcher, *program)]

        def latest():
            step, pid, moment = jobs[-1].expect(r"step (\S+) pid (\d+) at (\S+)\n")[-1]
            return float(step), int(pid), float(moment)

        latest()
        time.sleep(8)
        if kills:
            os.kill(latest()[1], signal.SIGKILL)
            time.sleep(KILL_SECONDS - 2)
        first, _, begin = latest()
        for period in range(kills):
            time.sleep(max(0, begin + period * KILL_SECONDS + random.uniform(0, 4) - time.monotonic()))
            os.kill(latest()[1], signal.SIGKILL)
        time.sleep(begin + max(kills, 1) * KILL_SECONDS - time.monotonic())
        last, _, end = latest()
        stop(*jobs)
        return (last - first) / (max(end, begin + max(kills, 1) * KILL_SECONDS - 0.1) - begin)


def loss(_box):
    peers = [("torchrun", TORCHRUN, "torch.save")]
    if PEERS:
        peers += [
            ("ft_launcher", f"{PEERS}/ft_launcher", "torch.save"),
            ("DLRover", f"{PEERS}/dlrover-run", "dlrover"),
            ("torchft", None, "torchft"),
        ]
    full = steps_a_second(DTRAIN, "nothing", 60, 0)
    for size in (60, 1024):
        show(
            f"Lost to keeping {size} MiB, with no failure",
            100 - 100 * steps_a_second(DTRAIN, "dtrain", size, 0) / full,
            "%",
        )
        ours = 100 - 100 * steps_a_second(DTRAIN, "dtrain", size, KILLS) / full
        for name, launcher, way in peers:
            if size == 60 or way != "torch.save":
                theirs = 100 - 100 * steps_a_second(launcher, way, size, KILLS) / full
                compare(f"Lost with {size} MiB and a kill every {KILL_SECONDS} s", ours, theirs, "%", name)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("restart", "pause", "loss"):
        with tempfile.TemporaryDirectory() as scratch:
            globals()[name](Sandbox(Path(scratch)))
