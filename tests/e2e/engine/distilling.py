"""Configurations in both of torchdistill's forms, and the files that they name."""

import json
import pickle
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "torchdistill"


def write_cifar(root, protocol=2):
    """As torchvision unpacks it, with ten images in each file."""
    random = np.random.default_rng(0)
    (root / "cifar-10-batches-py").mkdir(parents=True)
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        batch = {
            "data": random.integers(256, size=(10, 3072), dtype=np.uint8),
            "labels": random.permutation(10).tolist(),
        }
        (root / "cifar-10-batches-py" / name).write_bytes(pickle.dumps(batch, protocol))
    (root / "cifar-10-batches-py/batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))


def configuration(box, form, training, *replacements):
    """`form` is old or new. Each has one file for its data and models, and one for each training."""
    text = (FOLDER / f"{form}.yaml").read_text() + (FOLDER / f"{form}-{training}.yaml").read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    return box.write("config.yaml", text)


def imported_losses(box, config, **options):
    box.write("jobs/job.yaml", box.run("import", "torchdistill", config, status=0).stdout)
    box.launch("--nproc-per-node", 1, "jobs/job.yaml", "train.log_every=1", "output=out", **options)
    rows = map(json.loads, (box.folder / "out/metrics.jsonl").read_text().splitlines())
    return [row["loss"] for row in rows if "loss" in row]
