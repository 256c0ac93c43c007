"""Jobs with Python components lose no bit to a failure, and their failures are named."""

import json
import random
import re
import shutil
import sys

import pytest
from harness import ROOT, variant

RESTARTS = ("--max-restarts", 9, "--restart-backoff", 0)
PICTURES = {
    "data": {"train": {"type": "parts.Pictures", "noise": 0.1}},
    "model": {"type": "parts.plain_convolutions"},
    "loss": {"type": "CrossEntropyLoss"},
    "optimizer": {"type": "AdamW"},
    "train": {"epochs": 2, "global_batch_size": 6},
}


def bits(box, output):
    return (box.folder / output / "model.safetensors").read_bytes()


@pytest.fixture
def job(box, scripts):
    shutil.copy(scripts / "parts.py", box.folder)
    return box.write("job.json", json.dumps(PICTURES))


@pytest.mark.parametrize("shard", ["none", variant("parameters")])
def test_random_kills_give_the_unbroken_bits(box, scripts, shard):
    unbroken = box.launch("--nproc-per-node", 2, scripts / "noisy.py", "unbroken", shard).stdout
    dice = random.Random(shard)
    kills = f"0 1,1 {dice.randrange(5, 8)},0 {dice.randrange(13, 20)}"
    broken = box.launch(
        "--nproc-per-node", 2, *RESTARTS, scripts / "noisy.py", "broken", shard, env={"KILLS": kills}
    )
    assert bits(box, "broken") == bits(box, "unbroken")
    assert re.findall("sum .*", broken.stdout) == re.findall("sum .*", unbroken)
    assert re.search("Going on after step [1-9]", broken.stdout)
    assert [each["root_cause"]["ranks"] for each in box.report()["attempts"][:-1]] == [[0], [1], [0]]


def test_an_exception_in_a_data_set_names_its_sample_and_costs_no_bit(box, job):
    box.launch(job, "output=unbroken", "data.threads=0")
    box.launch(*RESTARTS, job, "output=broken", env={"FAULT": "sample raise 0 2"})
    assert bits(box, "broken") == bits(box, "unbroken")
    cause = box.report()["attempts"][0]["root_cause"]
    assert "ValueError: a fault on purpose (in sample 17 of data.train)" in cause["message"]
    assert re.search(r'parts.py", line \d+, in __getitem__', cause["traceback"])
    assert "_engine" not in cause["traceback"]

    box.write("parts.py", (box.folder / "parts.py").read_text().replace("index % 4", "index % 3"))
    assert "python.source.parts was" in box.run("check", job, "output=broken", status=2).stderr
    scored = box.run("eval", job, "output=broken", "data.test.type=parts.Pictures", status=0)
    assert "python.source.parts was" in scored.stderr


def test_a_spare_that_cannot_reach_its_launcher_never_runs_the_script(box):
    env = {"PYTHONPATH": ROOT / "lib/python", "DTRAIN_CHANNEL": "nobody", "DTRAIN_SPARE": 1}
    assert box.run("-c", "print('ran')", program=sys.executable, env=env, status=1).stdout == ""


def test_a_hang_shows_the_python_line(box, scripts):
    flags = ("--nproc-per-node", 2, "--hang-timeout", 2)
    box.launch(*flags, scripts / "noisy.py", "out", "none", env={"FAULT": "forward hang 1 3"}, status=1)
    cause = box.report()["attempts"][0]["root_cause"]
    assert (cause["kind"], cause["ranks"]) == ("hang", [1])
    assert 'fault("forward")' in cause["traceback"]
