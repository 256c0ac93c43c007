"""Ten times the usual sizes, each under a cap on time and on the memory of its largest process."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from harness import DTRAIN, ROOT, Sandbox

MOST_SECONDS = 300
MOST_MIB = 128


def capped(box, title, *words, status=0, most_mib=MOST_MIB):
    start = time.monotonic()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(
        ["timeout", "-s", "KILL", str(MOST_SECONDS), DTRAIN, *map(str, words)], **box.options(**quiet)
    )
    _, outcome, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(outcome)
    print(f"{title:<36} {time.monotonic() - start:6.2f} s {usage.ru_maxrss / 1024:6.1f} MiB", flush=True)
    assert process.returncode == status and usage.ru_maxrss < most_mib * 1024


def train_on_a_million_images(box):
    pictures = sorted((ROOT / "configs/data/fashion-mnist/pictures").glob("*/*.png"))
    for label in range(1000):
        folder = box.folder / f"images/{label}"
        folder.mkdir(parents=True)
        first = shutil.copy(pictures[label % len(pictures)], folder / "0.png")
        for number in range(1, 1000):
            os.link(first, folder / f"{number}.png")
    job = box.write(
        "million.yaml",
        """
        output: trained
        data: {train: {type: image_folder, root: images, channels: 1}}
        model: {type: Sequential, layers: [{type: Flatten}, {type: Linear, in_features: 784, out_features: 1000}]}
        loss: {type: CrossEntropyLoss}
        optimizer: {type: SGD}
        train: {epochs: 1, global_batch_size: 1000}
        """,
    )
    capped(box, "Checking a job of a million images", "check", job, most_mib=512)
    capped(box, "Checking it again", "check", job, most_mib=512)
    capped(box, "An epoch of them, on two workers", "launch", "--nproc-per-node", 2, job, most_mib=512)
    assert json.loads((box.folder / "trained/metrics.jsonl").read_text().splitlines()[-1])["step"] == 1000


def train_on_4_gb_of_tokens(box):
    with (box.folder / "text.bin").open("wb") as file:
        for _ in range(4000):
            file.write(b"\1\0" * 500_000)
    job = box.write(
        "tokens.yaml",
        """
        data: {train: {type: tokens, file: text.bin, dtype: uint16, sequence_length: 128}}
        model: {type: Embedding, num_embeddings: 2, embedding_dim: 2}
        loss: {type: CrossEntropyLoss}
        optimizer: {type: SGD}
        train: {steps: 10, global_batch_size: 8}
        """,
    )
    capped(box, "Checking a job of 4 GB of tokens", "check", job, most_mib=512)
    capped(box, "Ten steps of it, on two workers", "launch", "--nproc-per-node", 2, job, most_mib=512)

    def own_mib(output):
        """What no file backs, after samples from all over the file."""
        running = box.start("launch", job, "train.steps=1000000000", f"output={output}")
        running.expect("step 5000/")
        status = Path(f"/proc/{box.status()['workers'][0]['pid']}/status").read_text()
        running.process.terminate()
        running.wait()
        return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) / 1024

    large = own_mib("large")
    os.truncate(box.folder / "text.bin", 4_000_000)
    small = own_mib("small")
    print(f"A worker's own memory with 4 MB of tokens and with 4 GB: {small:.1f} and {large:.1f} MiB")
    assert large < small + 8


def main(box):
    shell = ("--no-python", "sh", "-c")
    capped(
        box,
        "128 workers, one of which fails",
        "launch",
        "--nproc-per-node",
        128,
        *shell,
        "[ $RANK = 77 ] && exit 3; exec sleep 100",
        status=3,
    )
    assert box.report()["attempts"][0]["root_cause"]["ranks"] == [77]

    flags = ("--nproc-per-node", 2, "--max-restarts", 1000, "--restart-backoff", 0)
    capped(box, "1,000 restarts", "launch", *flags, *shell, "seq 2000 >&2; exit 3", status=3)
    assert box.report()["attempts"][-1]["attempt"] == 1000

    capped(box, "A line of 100 MB", "launch", *shell, "head -c 100000000 /dev/zero | tr '\\0' x")
    capped(
        box,
        "5 GB of output",
        "launch",
        *shell,
        "yes 'step 1 loss 0.5 and a line of some ordinary length' | head -c 5000000000",
    )

    log = box.folder / "big.log"
    with log.open("wb") as file:
        block = b"[rank0]: step 1 loss 0.5 and a line of some ordinary length\n" * 100_000
        for _ in range(5_000_000_000 // len(block)):
            file.write(block)
        file.write(
            b'[rank3]: Traceback (most recent call last):\n[rank3]:   File "a.py", line 1, in f\n[rank3]: KeyError: 7\n'
        )
    del block
    capped(box, "Inspecting a saved log of 5 GB", "inspect", log)
    log.unlink()

    train_on_a_million_images(box)
    train_on_4_gb_of_tokens(box)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Sandbox(Path(folder)))
