"""Compares the engine with torchvision, timm and TensorBoard. They are downloads, so CI leaves this out.

usage: scripts/peer-python -m pytest tests/e2e/engine/check_peers.py
"""

import json
import sys
import urllib.request

import numpy as np
import pytest
import timm
import timm.utils
import torch
import torchvision
from harness import ROOT, eventually, free_port
from huggingface_hub import hf_hub_download
from jobs import NOISY, Job, arrays, faulty, layer
from PIL import Image
from reference import Reference
from safetensors.torch import load_file
from torchvision.transforms import v2


def image_job(box, size, model, **changes):
    random = np.random.default_rng(0)
    data = arrays(
        box,
        "large",
        random.integers(256, size=(4, 3, size, size), dtype=np.uint8),
        random.integers(10, size=4),
    )
    train = {"epochs": 1, "global_batch_size": 4}
    return Job(
        box,
        data={"train": data | {"shuffle": False}, "eval": data},
        model=model,
        optimizer={"lr": 1e-4},
        train=train,
        **changes,
    )


@pytest.mark.parametrize("depth", [18, 34, 50])
def test_resnet_trains_as_torchvision_does(box, depth):
    job = image_job(box, 64, layer("ResNet", depth=depth))
    Reference(job, build=lambda _: torchvision.models.get_model(f"resnet{depth}")).train().assert_matches(
        job.run(), 1e-3
    )


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_published_resnet_weights(box, name):
    path = hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")
    job = image_job(box, 224, layer("ResNet", depth=int(name[-2:])))
    reference = Reference(job, build=lambda _: timm.create_model(name))
    reference.model.load_state_dict(load_file(path))
    reference.train().assert_matches(job.run(f"model.weights={path}"))


def test_eval_scores_a_fine_tuned_resnet_as_timm_does(box):
    sample = ROOT / "configs/data/fashion-mnist/pictures"
    for index, path in enumerate(sorted(sample.glob("*/*.png"))):
        Image.open(path).resize((64, 64)).save(
            box.write(f"{'test' if index % 3 == 0 else 'train'}/{path.parent.name}/{path.name}", "")
        )
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    data = {
        part: layer("image_folder", root=part, transforms=[layer("Normalize", mean=mean, std=std)])
        for part in ("train", "test")
    }
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model = layer("ResNet", num_classes=10, weights=weights, skip_weights=["fc"])
    output = Job(
        box, data=data | {"eval": None}, model=model, optimizer=layer("AdamW"), train={"epochs": 4}
    ).run()

    theirs = timm.create_model(
        "resnet18", num_classes=10, checkpoint_path=str(output.folder / "model.safetensors")
    ).eval()
    steps = torchvision.transforms.Compose(
        [torchvision.transforms.ToTensor(), torchvision.transforms.Normalize(mean, std)]
    )
    images, labels = torch.utils.data.default_collate(
        list(torchvision.datasets.ImageFolder(box.folder / "test", steps))
    )
    logits = theirs(images).detach()
    top1, top5 = timm.utils.accuracy(logits, labels, topk=(1, 5))
    expected = {
        "loss": torch.nn.functional.cross_entropy(logits, labels),
        "accuracy": top1 / 100,
        "top5_accuracy": top5 / 100,
    }
    assert expected["accuracy"] > 0.3
    for workers in (1, 3):
        ours = json.loads(
            box.run("eval", "--json", "--workers", workers, "job.json", "output=out", status=0).stdout
        )
        print(workers, ours, expected)
        assert {name: ours[name] for name in expected} == pytest.approx(
            {name: value.item() for name, value in expected.items()}, rel=1e-5
        )


def test_vision_transformer_gives_timm_outputs(box):
    job = image_job(box, 224, layer("VisionTransformer", embed_dim=192, num_heads=3))
    reference = Reference(job, build=lambda _: timm.create_model("vit_tiny_patch16_224"))
    reference.train().assert_matches(job.run(), 1e-5)

    np.save(box.folder / "outputs.npy", reference.values["model"].numpy())
    compare = [
        "loss.type=L1Loss",
        "optimizer.lr=0",
        "data.train.targets=outputs.npy",
        "data.eval.targets=outputs.npy",
    ]
    assert (
        job.run("model.weights=out/model.safetensors", *compare, output="same").evaluations()[0]["loss"]
        < 1e-5
    )


@pytest.mark.parametrize("shape", [(37, 53), (64, 21)])
def test_resize_and_centre_crop_are_torchvision_s(box, shape):
    images = torch.randint(256, (2, 3, *shape), dtype=torch.uint8)
    expected = v2.Compose([v2.Resize(24), v2.CenterCrop((27, 19))])(images / 255).flatten(1)
    transforms = [layer("Resize", size=24), layer("CenterCrop", size=[27, 19])]
    data = arrays(box, "odd", images.numpy(), expected.numpy(), transforms=transforms)
    job = Job(box, data={"train": data, "eval": None}, loss=layer("L1Loss"), optimizer={"lr": 0})
    job.spec["model"] = layer("Sequential", layers=[layer("Flatten"), layer("PReLU")])
    assert job.run().steps()[0]["loss"] < 1e-6


def test_tensorboard_shows_each_step_once_after_a_restart(box):
    job = faulty(box, NOISY, checkpoint={"every_steps": 2})
    output = job.run(flags=["--max-restarts", 1], env={"FAULT": "9 0 8"})
    port = free_port()
    box.start(
        "-m",
        "tensorboard.main",
        "--logdir",
        output.folder,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--load_fast",
        "false",
        program=sys.executable,
    ).expect("TensorBoard .* at http")

    def served(tag, count):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=.&tag={tag}") as reply:
                points = json.load(reply)
        except urllib.error.HTTPError:
            return None
        return points if len(points) >= count else None

    points = eventually(lambda: served("train/loss", 12))
    assert [step for _, step, _ in points] == list(range(1, 13))
    assert [value for *_, value in points] == pytest.approx([row["loss"] for row in output.steps()])
    accuracies = [value for *_, value in eventually(lambda: served("eval/accuracy", 3))]
    assert accuracies == pytest.approx([evaluation["accuracy"] for evaluation in output.evaluations()])
