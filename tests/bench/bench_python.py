"""Python models in the engine, beside PyTorch.

usage: bench_python.py [steps] [memory] [pause] [loading] [gpu]
For `steps`, $CASES replaces the cases, as in "gpt2-5M:8 resnet18:4", $WAYS the contenders, as in "engine,ddp", and
$ROUNDS the three turns that count.
"""

import importlib.util
import itertools
import os
import re
import signal
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("DTRAIN_TEST_DEADLINE", "1800")

from measure import ROOT, Sandbox, alternate, compare, has_gpu, show  # noqa: E402

SCRIPTS = Path(__file__).with_name("scripts")
CASES = "gpt2-5M:2 gpt2-5M:8 gpt2-81M:1 gpt2-81M:4 bert-base:1 bert-base:4 resnet18:2 resnet18:8 vit-small:1 vit-small:4"
# Those of a group are in memory together.
WAYS = "engine,ddp engine,tuned-ddp engine,trainer engine-fsdp,fsdp2"
# What the engine does for itself.
KEPT_PAGES = {"MALLOC_MMAP_MAX_": 0, "MALLOC_TRIM_THRESHOLD_": 1 << 40}


def start(box, way, cases, ranks, env=None):
    arguments = ("--nproc-per-node", ranks, SCRIPTS / "python_models.py", way, *cases)
    options = {
        "env": (KEPT_PAGES if way == "tuned-ddp" else {}) | (env or {}),
        "cwd": tempfile.mkdtemp(dir=box.folder),
    }
    if way.startswith("engine"):
        return box.start("launch", *arguments, **options)
    return box.start(
        "-m", "torch.distributed.run", "--standalone", *arguments, program=sys.executable, **options
    )


class Contender:
    """A job that steps only in its turn, so that its peers meet the same machine within seconds."""

    def __init__(self, box, way, cases, ranks):
        path = f"{tempfile.mkdtemp(dir=box.folder)}/turns"
        self._server = socket.create_server(path, family=socket.AF_UNIX)
        self._server.settimeout(300)
        self._size, self._ranks = ranks, []
        self.job = start(box, way, cases, ranks, {"TURNS": path})

    def await_turn(self):
        """Returns the seconds of a step in the last."""
        self._ranks = self._ranks or [self._server.accept()[0] for _ in range(self._size)]
        answers = [each.recv(100) for each in self._ranks]
        assert all(answers), self.job.wait()
        return max(map(float, answers))

    def step(self, count):
        for each in self._ranks:
            each.sendall(b"%d" % count)


def in_turns(box, ways, cases, ranks, length):
    """For each case, the median seconds of a step in each way. The first two turns do not count."""

    def turn(contender):
        contender.step(length)
        return contender.await_turn()

    contenders = [Contender(box, way, cases, ranks) for way in ways]
    for _ in cases:
        for each in contenders:
            each.await_turn()
        turns = [lambda each=each: turn(each) for each in contenders]
        alternate(*turns, rounds=2)
        yield alternate(*turns, rounds=int(os.environ.get("ROUNDS", 3)))
        for each in contenders:
            each.step(0)
    for each in contenders:
        each.job.wait()


def steps(box, cases=None, ranks=2, length=1):
    cases = cases or os.environ.get("CASES", CASES).split()
    for ours, *peers in (each.split(",") for each in os.environ.get("WAYS", WAYS).split()):
        ratios = {peer: [] for peer in peers}
        for _, own in itertools.groupby(cases, lambda case: case.split(":")[0]):
            own = list(own)
            for case, times in zip(own, in_turns(box, (ours, *peers), own, ranks, length), strict=True):
                for peer, time_of_peer in zip(peers, times[1:], strict=True):
                    row = (f"A step of {case}, {ours}", 1000 * times[0], 1000 * time_of_peer, "ms", peer)
                    ratios[peer].append(compare(*row))
        for peer, each in ratios.items():
            show(f"Geometric mean, {ours} over {peer}", statistics.geometric_mean(each), "x")


def gpu(box):
    if not importlib.util.find_spec("timm"):
        print("SKIPPED: there is no timm")
    elif has_gpu():
        steps(box, ["gpt2-5M:8", "gpt2-81M:32", "resnet18:64"], ranks=1, length=10)


def memory(box):
    def peak(way, ranks):
        job = start(box, way, ["gpt2-300M:1"], ranks)
        job.expect(r"peak \S+\n", ranks)
        job.wait()
        return max(map(float, re.findall(r"peak (\S+)\n", job.output)))

    ours = peak("engine-fsdp", 4)
    compare("Peak memory of a worker of four, 300 M parameters", ours, peak("fsdp2", 4), "MiB", "fsdp2")
    compare("The same", ours, peak("ddp", 1), "MiB", "one unsharded PyTorch worker")
    compare("The same", ours, peak("engine", 1), "MiB", "one unsharded engine worker")


def pause(box):
    """From a kill to the end of the next step, which may be one that is done again."""
    sizes = "n_layer: 4, n_embd: 256, n_head: 4, vocab_size: 8192, use_cache: false"
    (box.folder / "tokens.bin").write_bytes(bytes(range(256)) * 4000)
    box.write(
        "job.yaml",
        f"""
        model: {{type: transformers.GPT2LMHeadModel, config: {{type: transformers.GPT2Config, {sizes}}}}}
        data: {{train: {{type: tokens, file: tokens.bin, dtype: uint8, sequence_length: 32}}}}
        loss: {{type: CrossEntropyLoss}}
        optimizer: {{type: AdamW}}
        train: {{steps: 100000, global_batch_size: 2, log_every: 1}}
        """,
    )
    for shard in ("none", "parameters"):
        flags = ("--nproc-per-node", 2, "--max-restarts", 9, "--restart-backoff", 0)
        job = box.start(
            "launch",
            *flags,
            "job.yaml",
            f"output={shard}",
            f"parallel.shard={shard}",
            env={"LOGLEVEL": "DEBUG"},
        )
        delays = []
        for count in range(1, 4):
            job.expect("the spares are ready", count)
            victim, killed = box.status()["workers"][count % 2]["pid"], time.monotonic()
            os.kill(victim, signal.SIGKILL)
            job.expect(r"Going on after step.*\n(?:.*\n)*?.*step \d+/", count)
            delays.append(time.monotonic() - killed)
        job.process.terminate()
        job.wait()
        show(
            f"Worker killed to next step, small GPT-2, shard: {shard}", 1000 * statistics.median(delays), "ms"
        )


def loading(box):
    def rate(way, processes):
        script = (SCRIPTS / "python_loading.py", way, processes)
        return float(re.search(r"loaded (\S+)", box.launch(*script, env={"OMP_NUM_THREADS": 1}).stdout)[1])

    for processes in (1, 2):
        rates = alternate(
            *(lambda way=way, count=processes: rate(way, count) for way in ("engine", "pytorch")), rounds=3
        )
        compare(f"torchvision's transforms, {processes} processes", *rates, "images/s", "DataLoader", True)


if __name__ == "__main__":
    if not importlib.util.find_spec("timm") and (ROOT / "scripts").exists():
        os.execv(ROOT / "scripts/peer-python", ["peer-python", *sys.argv])
    for name in sys.argv[1:] or ("steps", "memory", "pause", "loading"):
        with tempfile.TemporaryDirectory() as scratch:
            sandbox = Sandbox(Path(scratch))
            try:
                globals()[name](sandbox)
            finally:
                sandbox.close()
