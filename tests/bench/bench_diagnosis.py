"""What diagnosis costs, and with --matrix, how often it is right.

usage: bench_diagnosis.py [--matrix REPEATS [--busy] [--torchrun] [--only REGEX]]
"""

import argparse
import contextlib
import itertools
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from measure import BUILD, DTRAIN, ROOT, TORCHRUN, Sandbox, alternate, compare, on_core, seconds, show

sys.path.insert(0, str(ROOT / "tests/e2e"))
from diagnosis.faults import FAULTS, mistakes, provoke  # noqa: E402

# Takes a few steps whenever it is told to, and answers with the time of one.
STEPS = """
import socket, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
bench = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
while bench.recv(1):
    start = time.perf_counter()
    for _ in range(20):
        model(torch.ones(64, 256)).sum().backward()
    bench.sendall(f"{(time.perf_counter() - start) / 20}".encode())
"""
CRASH = """
import ctypes, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    print("crash at", time.time(), flush=True)
    ctypes.string_at(0) if sys.argv[1] == "segfault" else {}["key"]
dist.barrier()
"""


@contextlib.contextmanager
def sandbox():
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Sandbox(Path(folder))) as box:
        yield box


def step_times(box, variants):
    """Each variant's mean step. The jobs take turns of milliseconds on one core, so that drift cancels."""

    def turn(job):
        job.sendall(b".")
        return float(job.recv(64))

    with socket.create_server(("127.0.0.1", 0)) as server, contextlib.ExitStack() as stack:
        stack.callback(box.close)
        jobs = {}
        for name, flags in variants:
            command = ["launch", *flags, "steps.py", server.getsockname()[1]]
            box.start(*command, preexec_fn=on_core(0))
            jobs[name] = stack.enter_context(server.accept()[0])
        turns = [[turn(job) for job in jobs.values()] for _ in range(400)]
    return dict(zip(jobs, np.mean(turns[10:], axis=0), strict=True))


def measure_probe(box):
    def start(*flags):
        return seconds(lambda: box.launch(*flags, "empty.py"))

    box.write("empty.py", "")
    box.write("steps.py", STEPS)
    probed, bare = alternate(start, lambda: start("--no-probe"), rounds=41)
    show("The probe adds to a worker's start", 1000 * (probed - bare), "ms")

    # A job's place in the order is worth about 1%, so every order is tried.
    variants = {"probed": [], "bare": ["--no-probe"], "control": ["--no-probe"]}
    runs = [step_times(box, order) for order in 2 * list(itertools.permutations(variants.items()))]
    probed, bare, control = (np.array([run[name] for run in runs]) for name in variants)
    for work, times in [
        (f"The probe adds to a DDP step of {1000 * bare.mean():.2f} ms", probed),
        ("  another job without it differs by", control),
    ]:
        added = 100 * (times / bare - 1)
        show(work, added.mean(), f"%, standard error {added.std(ddof=1) / len(added) ** 0.5:.1f}")


def measure_summary(box):
    def delay(*command, program):
        output = box.run(*command, program=program).stdout
        return time.time() - float(re.search(r"crash at (\S+)", output)[1])

    box.write("crash.py", CRASH)
    for how in ("exception", "segfault"):
        job = ["--nproc-per-node", 3, "crash.py", how]
        delays = alternate(
            lambda job=job: delay("launch", *job, program=DTRAIN),
            lambda job=job: delay(*job, program=TORCHRUN),
            rounds=3,
        )
        compare(f"From a rank's {how} to the summary and the exit", *delays, "s", "torchrun")


def measure_logs(box):
    lines = {
        "plain": "[rank3]: 2027-01-02 13:05:01 INFO epoch 3 step 1200 loss 0.4312 lr 3.0e-04\n",
        "coloured bars": "\x1b[36m(Worker pid=77)\x1b[0m "
        + "\r 45%|####5     | 450/1000 [00:45<00:55, 9.9it/s]" * 4
        + "\r\n",
    }
    for name, line in lines.items():
        path = box.folder / "big.log"
        with path.open("w") as log:
            log.writelines([line * 10_000] * (500_000_000 // (10_000 * len(line))))
            log.write("Traceback (most recent call last):\nValueError: found\n")
        (best,) = alternate(lambda path=path: seconds(lambda: box.run("inspect", path, status=0)), rounds=3)
        assert box.report(path)["attempts"][0]["root_cause"]["message"] == "ValueError: found"
        show(f"Reading a saved log: {name}", path.stat().st_size / best / 1e6, "MB/s")


def measure_scale():
    subprocess.run([ROOT / "scripts/build", "report_scale"], check=True, stdout=subprocess.DEVNULL)
    for row in subprocess.check_output(
        [BUILD / "tests/launcher/report/report_scale"], text=True
    ).splitlines():
        time_taken, _, name = row.partition(" ")
        show(f"Diagnosing 16,384 ranks: {name}", float(time_taken), "s")


def dtrain_is_right(fault):
    with sandbox() as box:
        output = provoke(box, fault)
        if wrong := mistakes(fault, box.report()):
            print(f"{fault}: wrong {', '.join(wrong)}\n{output[output.rfind('dtrain: job') :]}", flush=True)
        return not wrong


def torchrun_score(fault):
    """Whether its "Root Cause" is a rank to blame, and whether that entry also names the cause."""
    with sandbox() as box:
        entry = provoke(box, fault, TORCHRUN).rpartition("Root Cause")[2]
    right_rank = int(re.search(r"rank\s+: (\d+)", entry)[1]) in fault.blamed
    return right_rank, right_rank and bool(re.search(fault.message, entry))


def score_matrix(options):
    faults = [fault for fault in FAULTS if re.search(options.only, str(fault))]
    spinners = [
        subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in os.sched_getaffinity(0) if options.busy
    ]
    try:
        # Most of a fault's time is a timeout or a start-up, so a busy machine runs several at once.
        with ThreadPoolExecutor(6 if options.busy else 1) as pool:
            for fault in faults:
                right = sum(pool.map(dtrain_is_right, [fault] * options.matrix))
                row = f"{fault!s:<26} dtrain {right} of {options.matrix}"
                if options.torchrun:
                    row += "   torchrun: rank {}, cause {}".format(
                        *("right" if each else "wrong" for each in torchrun_score(fault))
                    )
                print(row, flush=True)
    finally:
        for spinner in spinners:
            spinner.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matrix", type=int, metavar="REPEATS")
    parser.add_argument("--busy", action="store_true", help="keep every core busy meanwhile")
    parser.add_argument("--torchrun", action="store_true", help="also score torchrun, once for each fault")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the faults' names")
    options = parser.parse_args()
    if options.matrix is not None:
        return score_matrix(options)
    with sandbox() as box:
        measure_probe(box)
        measure_summary(box)
        measure_logs(box)
    measure_scale()


main()
