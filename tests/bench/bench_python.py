"""Python models in the engine, beside PyTorch.

usage: bench_python.py [steps] [memory] [pause] [loading] [gpu]
$CASES replaces the cases of `steps`, as in "gpt2-5M:8 resnet18:4".
"""

import importlib.util
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("DTRAIN_TEST_DEADLINE", "1800")

from measure import ROOT, Sandbox, alternate, compare, has_gpu, show  # noqa: E402

SCRIPTS = Path(__file__).with_name("scripts")
CASES = "gpt2-5M:2 gpt2-5M:8 gpt2-81M:1 gpt2-81M:4 bert-base:1 bert-base:4 resnet18:2 resnet18:8 vit-small:1 vit-small:4"
# What the engine does for itself.
KEPT_PAGES = {"MALLOC_MMAP_MAX_": 0, "MALLOC_TRIM_THRESHOLD_": 1 << 40}


def measured(box, way, cases, ranks=2, env=None):
    """For each case, the seconds of a step and the peak MiB, of the rank with the most."""
    arguments = ("--nproc-per-node", ranks, SCRIPTS / "python_models.py", way, *cases)
    env = (KEPT_PAGES if way == "tuned-ddp" else {}) | (env or {})
    with tempfile.TemporaryDirectory(dir=box.folder) as folder:
        if way.startswith("engine"):
            output = box.launch(*arguments, env=env, cwd=folder).stdout
        else:
            torchrun = ("-m", "torch.distributed.run", "--standalone")
            output = box.run(
                *torchrun, *arguments, program=sys.executable, env=env, cwd=folder, status=0
            ).stdout
    found = {case: re.findall(rf"measured {case} (\S+) (\S+)", output) for case in cases}
    return {
        case: [max(map(float, column)) for column in zip(*rows, strict=True)] for case, rows in found.items()
    }


def steps(box, cases=None, ranks=2, env=None):
    pairs = (("engine", "ddp"), ("engine", "tuned-ddp"), ("engine", "trainer"), ("engine-fsdp", "fsdp2"))
    cases = cases or os.environ.get("CASES", CASES).split()
    ratios = {pair: [] for pair in pairs}
    for model in dict.fromkeys(case.split(":")[0] for case in cases):
        own = [case for case in cases if case.startswith(f"{model}:")]
        found = {way: measured(box, way, own, ranks, env) for way in dict.fromkeys(sum(pairs, ()))}
        for case in own:
            for ours, peer in pairs:
                times = (1000 * found[way][case][0] for way in (ours, peer))
                ratios[ours, peer].append(compare(f"A step of {case}, {ours}", *times, "ms", peer))
    for (ours, peer), each in ratios.items():
        show(f"Geometric mean, {ours} over {peer}", statistics.geometric_mean(each), "x")


def gpu(box):
    if not importlib.util.find_spec("timm"):
        print("SKIPPED: there is no timm")
    elif has_gpu():
        steps(box, ["gpt2-5M:8", "gpt2-81M:32", "resnet18:64"], ranks=1, env={"STEPS": 20})


def memory(box):
    def peak(way, ranks):
        return measured(box, way, ["gpt2-300M:1"], ranks, {"STEPS": 1})["gpt2-300M:1"][1]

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
