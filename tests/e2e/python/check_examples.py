"""All the examples, some of which download a model. Run it with scripts/peer-python -m pytest."""

import json
import sys

import pytest
from harness import ROOT

EXAMPLES = ROOT / "configs/python"


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("names", ["gpt2", "timm,super-resolution,detector,table"])
def test_each_matches_pytorch(box, scripts, names, ranks):
    shardings = ("none", "optimizer", "gradients", "parameters")
    output = box.launch("--nproc-per-node", ranks, scripts / "examples.py", names, *shardings).stdout
    assert output.count("agrees") == len(names.split(",")) * len(shardings) * ranks


@pytest.mark.parametrize("name", ["timm", "super-resolution", "table"])
def test_each_learns(box, name):
    box.launch("--nproc-per-node", 2, EXAMPLES / f"{name}.yaml", "output=out")
    rows = map(json.loads, (box.folder / "out/metrics.jsonl").read_text().splitlines())
    losses = [row["eval"]["loss"] for row in rows if "eval" in row]
    assert losses[-1] < 0.8 * losses[0]


def test_from_a_text_to_a_generated_sample(box):
    box.launch("--nproc-per-node", 2, EXAMPLES / "gpt2.yaml", "output=out", "train.epochs=1")
    sample = box.run(EXAMPLES / "generate.py", "out", "The Licensor", program=sys.executable, status=0).stdout
    assert sample.startswith("The Licensor") and len(sample.split()) > 3
