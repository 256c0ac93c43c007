"""Imported jobs beside torchdistill itself: its latest release for the new form, and 0.3.3 for the old.

scripts/peer-python -m pytest tests/e2e/engine/check_torchdistill.py
"""

import argparse
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from distilling import configuration, imported_losses, write_cifar
from harness import ROOT
from torchdistill.models.registry import get_model

TRAIN = """
    import json, sys, types, torch, torchvision
    sys.modules["torch._six"] = types.SimpleNamespace(string_classes=(str, bytes))  # For 0.3.3.
    sys.modules["torchdistill.models.custom"] = types.SimpleNamespace(CUSTOM_MODEL_CLASS_DICT={}, CUSTOM_MODEL_FUNC_DICT={})
    torchvision.datasets.Kinetics400 = torchvision.datasets.Kinetics
    from torchdistill.common import main_util, yaml_util
    from torchdistill.core.distillation import get_distillation_box
    from torchdistill.datasets import util
    from torchdistill.models.registry import get_model

    torchvision.datasets.cifar.check_integrity = lambda *_: True
    config = yaml_util.load_yaml_file("config.yaml")
    is_old = "type" in config["datasets"].get("cifar10", {})
    datasets = util.get_all_datasets(config["datasets"]) if is_old else config["datasets"]
    models = []
    for each in config["models"].values():
        models.append(get_model(each["name" if is_old else "key"], **each["params" if is_old else "kwargs"]))
        models[-1].load_state_dict(torch.load(each["ckpt" if is_old else "src_ckpt"], weights_only=False)["model"])
    models[0].eval()  # As 0.3.3 does. Today's release leaves the teacher's mode to its caller.
    box = get_distillation_box(*models, datasets, config["train"], torch.device("cpu"), None, False, 1)
    losses = []
    for epoch in range(box.num_epochs):
        (box.pre_process if is_old else box.pre_epoch_process)(epoch=epoch)
        for inputs, targets, more in box.train_data_loader:
            loss = (box if is_old else box.forward_process)(inputs, targets, more)
            losses.append(loss.item())
            box.update_params(loss) if is_old else box.post_forward_process(loss=loss)
        box.post_process() if is_old else box.post_epoch_process()
    print(json.dumps(losses))
"""


@pytest.fixture(scope="module")
def old_release():
    folder = ROOT / ".cache/torchdistill-0.3.3"
    if not folder.exists():
        install = [
            "install",
            "--quiet",
            "--no-deps",
            "--target",
            folder,
            "torchdistill==0.3.3",
            "pycocotools",
        ]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return folder


def compare(box, config, teacher="resnet32", env=None, **arguments):
    write_cifar(box.folder / "data/cifar10")
    (box.folder / "ckpt").mkdir()
    torch.manual_seed(0)
    for name, given in ((teacher, arguments), ("resnet20", {})):
        whole = {"model": get_model(name, **given).state_dict(), "args": argparse.Namespace(device="cpu")}
        torch.save(whole, box.folder / f"ckpt/{name}.pt")
    theirs = json.loads(
        box.run(box.write("train.py", TRAIN), program=sys.executable, env=env, status=0).stdout.splitlines()[
            -1
        ]
    )
    ours = imported_losses(box, config, env={"PYTHON_EXEC": sys.executable})
    print("largest relative difference", np.abs(np.array(ours) / theirs - 1).max())
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)


@pytest.mark.parametrize("training", ["kd", "at", "stages"])
@pytest.mark.parametrize("form", ["new", "old"])
def test_the_losses_are_torchdistill_s(box, old_release, form, training):
    compare(
        box, configuration(box, form, training), env={"PYTHONPATH": old_release if form == "old" else None}
    )


def test_with_a_python_teacher_and_python_transforms(box):
    equalize = (
        "- !import_call {key: 'torchvision.transforms.RandomEqualize', init: {kwargs: {p: 1}}}\n" + 22 * " "
    )
    first = "- !import_call\n                        key: 'torchvision.transforms.ToTensor'"
    config = configuration(box, "new", "at", ("'resnet32'", "'wide_resnet16_8'"), (first, equalize + first))
    compare(box, config, "wide_resnet16_8")
