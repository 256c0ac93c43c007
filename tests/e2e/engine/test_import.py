"""dtrain import torchdistill, and the files that its jobs read. check_torchdistill.py compares the trainings."""

import json
import os
import pickle

import numpy as np
import pytest
import torch
import torchvision
import yaml
from distilling import configuration, imported_losses, write_cifar
from jobs import Job, layer, linear, sequential


def imported(box, config, status=0):
    for name in ("resnet20", "resnet32"):
        box.write(f"ckpt/{name}.pt", "")
    return box.run("import", "torchdistill", config, status=status)


def line_of(config, text):
    return next(number for number, line in enumerate(config.read_text().splitlines(), 1) if text in line)


def test_both_forms_give_the_same_job(box):
    old, new = (
        yaml.safe_load(imported(box, configuration(box, form, "kd")).stdout) for form in ("old", "new")
    )
    assert old == new
    assert new["teacher"] == layer(
        "ResNet", depth=32, num_classes=10, weights=str(box.folder / "ckpt/resnet32.pt")
    )
    assert new["loss"] == layer("KDLoss", temperature=4, alpha=0.9, target="teacher")


def test_the_first_loss_is_that_of_torchvision_s_data_and_models(box, monkeypatch):
    """This also takes a random split, both of torch.save's formats, and a loss with several inputs."""
    write_cifar(box.folder / "data/cifar10")
    student, teacher = (torchvision.models.resnet18(num_classes=10) for _ in range(2))
    (box.folder / "ckpt").mkdir()
    torch.save(torch.nn.DataParallel(student).state_dict(), box.folder / "ckpt/student.pt")
    torch.save(
        {"model": teacher.state_dict()}, box.folder / "ckpt/resnet18.pt", _use_new_zipfile_serialization=False
    )
    box.write(
        "jobs/mine.py",
        "def Hint(**_): return lambda ours, theirs, labels: (ours['layer3']['output'] - theirs['layer3']['output']).abs().mean()",
    )
    names = ("'resnet32'", "'resnet18'"), ("'resnet20'", "'resnet18'"), ("resnet20.pt", "student.pt")
    config = configuration(
        box, "new", "at", *names, ("'ATLoss'", "'mine.Hint'"), ("num_epochs: 3", "num_epochs: 1")
    )

    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    steps = [
        torchvision.transforms.ToTensor(),
        torchvision.transforms.Normalize([0.49, 0.48, 0.45], [0.25, 0.24, 0.26]),
    ]
    whole = torchvision.datasets.CIFAR10(
        box.folder / "data/cifar10", transform=torchvision.transforms.Compose(steps)
    )
    part = torch.utils.data.random_split(whole, [32, 18], torch.Generator().manual_seed(42))[0]
    images, labels = next(iter(torch.utils.data.DataLoader(part, 16)))
    ours, theirs = (
        torch.nn.Sequential(*list(each.children())[:7])(images) for each in (student, teacher.eval())
    )
    expected = (
        torch.nn.functional.cross_entropy(student(images), labels) + 1000 * (ours - theirs).abs().mean()
    )
    assert imported_losses(box, config)[0] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "phrase"),
    [
        ("'./ckpt/', *teacher", "'./gone/', *teacher", "the teacher would have random weights"),
        ("forward_hook: *hooks}", "forward_hook: *hooks, requires_grad: False}", "nothing to train"),
        (
            "forward_hook: *hooks}",
            "forward_hook: *hooks, frozen_modules: [conv1, bn1, layer1, layer2, layer3, fc]}",
            "nothing to train",
        ),
        ("['layer2', 'layer3']", "['layer2', 'layer3', 'layer4']", 'has no module "layer4"'),
        ("path: 'layer3'", "path: 'layer1'", "forward_hook does not list layer1"),
    ],
)
def test_mistakes_that_torchdistill_lets_through(box, old, new, phrase):
    config = configuration(box, "new", "at", (old, new))
    errors = imported(box, config, status=2).stderr
    assert phrase in errors and f"config.yaml:{line_of(config, new)}:" in errors


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("key: 'SGD'", "key: !import_call {key: 'os.mkdir', init: {args: ['ran']}}"),
        ("momentum: 0.9", "momentum: 0.9, maximize: True"),
        ("    requires_grad: False", "    requires_grad: True"),
        ("forward_hook: *hooks}", "forward_hook: *hooks, auxiliary_model_wrapper: {key: 'Mine'}}"),
        ("max_grad_norm: 2.0", "unheard_of: 2.0"),
    ],
)
def test_what_is_not_carried_over_is_listed_and_stops_the_job(box, old, new):
    config = configuration(box, "new", "at", (old, new))
    result = imported(box, config, status=1)
    place = f"config.yaml:{line_of(config, new)}:"
    assert place in result.stderr and any(
        place in each for each in yaml.safe_load(result.stdout)["not_imported"]
    )
    assert not (box.folder / "ran").exists()
    if "unheard_of" in new:
        assert (
            "could not carry these over"
            in box.run("check", box.write("job.yaml", result.stdout), status=2).stderr
        )


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickles_are_read_and_never_run(box, protocol):
    pixels = np.random.default_rng(0).integers(256, size=(4, 3072), dtype=np.uint8)
    batch = {b"trap": Trap(), b"data": pixels, b"fine_labels": [3, 99, 0, 1]}
    (box.folder / "batch").write_bytes(pickle.dumps(batch, protocol))
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 100))
    state = {"1.weight": model[1].weight.T.contiguous().T, "1.bias": model[1].bias}
    torch.save(
        {"state_dict": state, "trap": Trap(), "rate": 0.1, "seed": 2**70},
        box.folder / "w.pth",
        pickle_protocol=protocol,
    )
    job = Job(box, model=sequential(layer("Flatten"), linear(3072, 100)))
    job.arguments()
    data = "data.eval=" + json.dumps(layer("cifar", files="batch", labels="fine"))
    score = json.loads(box.run("eval", "job.json", data, "--weights", "w.pth", "--json", status=0).stdout)
    expected = torch.nn.functional.cross_entropy(
        model(torch.tensor(pixels) / 255), torch.tensor([3, 99, 0, 1])
    )
    assert score["loss"] == pytest.approx(expected.item(), rel=1e-5) and not (box.folder / "ran").exists()
