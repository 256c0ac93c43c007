"""Compares the shipped examples with PyTorch, less what is random. usage: examples.py EXAMPLE,... SHARD..."""

import pkgutil
import sys
from pathlib import Path

import numpy
import torch
import yaml
from PIL import Image
from reference import compare
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

FOLDER = Path(__file__).resolve().parents[4] / "configs/python"
sys.path.append(str(FOLDER))


def build(section, **changes):
    arguments = {key: each for key, each in section.items() if key not in ("type", "collate", "transforms")}
    paths = {key: str(FOLDER / arguments[key]) for key in ("file", "root") if key in arguments}
    return pkgutil.resolve_name(section["type"])(**arguments | paths | changes)


def gpt2(spec):
    model = build(spec["model"], resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, n_layer=2)
    job = {"data": {"train": build(spec["data"]["train"], length=16)}}
    return model, job, lambda model, batch: model(**batch).loss, {"batch": 4, "steps": 3, "tolerance": 1e-4}


def timm(spec):
    from torchvision.transforms import Compose

    transform = Compose([build(each) for each in spec["data"]["eval"]["transforms"]])
    data = torch.utils.data.Subset(build(spec["data"]["train"], transform=transform), range(0, 150, 5))
    job = {"data": {"train": data}, "loss": spec["loss"], "parallel": {"sync_batch_norm": True}}
    options = {"batch": 10, "steps": 3, "tolerance": 1e-3}
    return (
        build(spec["model"]),
        job,
        lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1]),
        options,
    )


def super_resolution(spec):
    def centre(path, side):
        pixels = torch.tensor(numpy.array(Image.open(path)))[None] / 255
        return pixels[:, side // 2 : -side // 2, side // 2 : -side // 2]

    data = spec["data"]["train"] | {"transforms": spec["data"]["eval"]["transforms"]}
    data |= {key: FOLDER / data[key] for key in ("inputs", "targets")}
    samples = [
        (centre(each, 14), centre(data["targets"] / each.name, 28))
        for each in sorted(data["inputs"].iterdir())
    ]
    teacher = spec["teacher"] | {"weights": FOLDER / spec["teacher"]["weights"]}
    layers = nn.Sequential(
        *(build(each | {"type": f"torch.nn.{each['type']}"}) for each in teacher["layers"])
    )
    layers.load_state_dict(load_file(teacher["weights"]))
    features = layers.eval()[:7]

    def loss(model, batch):
        output = model(batch[0])
        return functional.l1_loss(output, batch[1]) + 0.1 * functional.mse_loss(
            features(output), features(batch[1])
        )

    job = {"data": {"train": data}, "teacher": teacher, "loss": spec["loss"]}
    return build(spec["model"]), job, loss, {"samples": samples, "steps": 4, "tolerance": 2e-4}


def detector(spec):
    data = {
        "type": build(spec["data"]["train"]),
        "collate": pkgutil.resolve_name(spec["data"]["train"]["collate"]),
    }
    return (
        build(spec["model"]),
        {"data": {"train": data}},
        lambda model, batch: sum(model(*batch).values()),
        {},
    )


def table(spec):
    def loss(model, batch):
        return build(spec["loss"])(model(batch["numbers"], batch["category"]), batch["label"])

    return (
        build(spec["model"]),
        {"data": {"train": build(spec["data"]["train"])}, "loss": spec["loss"]},
        loss,
        {},
    )


for name in sys.argv[1].split(","):
    torch.manual_seed(0)
    *case, options = globals()[name.replace("-", "_")](yaml.safe_load((FOLDER / f"{name}.yaml").read_text()))
    compare(name, sys.argv[2:], *case, **options)
