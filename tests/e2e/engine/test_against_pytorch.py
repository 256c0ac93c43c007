"""From the same starting weights, the engine must end where one process of PyTorch does."""

import gzip
import itertools
import struct

import numpy as np
import pytest
import torch
import yaml
from harness import ROOT
from jobs import TEST_WORKER, Job, Output, arrays, conv, layer, linear, pictures, sequential
from PIL import Image
from reference import Reference
from safetensors.torch import load_file
from torch.nn import functional
from torch_models import build_model

ONE_CYCLE = layer("OneCycleLR", max_lr=0.05)
GROUPS = [{"params": ["*.bias"], "weight_decay": 0, "lr": 0.02}]
SHARDINGS = ("none", "optimizer", "gradients", "parameters")
TINY_BUCKETS = {"bucket_cap_mb": 0.0002}


def agree(job, ranks=2, round_size=None, tolerance=1e-4, data=None):
    reference = Reference(job, data).train(round_size)
    output = job.run(ranks=ranks)
    reference.assert_matches(output, tolerance)
    return output


@pytest.mark.parametrize(
    ("ranks", "shard"),
    [(1, "none"), (1, "parameters"), *itertools.product([2, 3], SHARDINGS), (4, "none"), (4, "parameters")],
)
def test_any_split_of_the_batch(box, ranks, shard):
    job = Job(
        box,
        optimizer=layer("AdamW", weight_decay=0.1, groups=GROUPS),
        scheduler=ONE_CYCLE,
        train={"micro_batch_size": 3, "clip_grad_norm": 0.5},
        parallel={"shard": shard, "ddp": TINY_BUCKETS},
    )
    assert ("2 blocks" if shard == "parameters" else "2 gradient buckets") in agree(job, ranks).text


@pytest.mark.parametrize("shard", ["none", "gradients", "parameters"])
def test_gloo(box, shard):
    job = Job(box, parallel={"shard": shard, "ddp": TINY_BUCKETS, "process_group": {"backend": "gloo"}})
    assert f"({job.device.upper().replace('-', '')}, Gloo)" in agree(job, ranks=3).text


@pytest.mark.parametrize(
    ("ranks", "micro", "drop_last"), list(itertools.product([1, 2, 3, 4], [16, 2], [False, True]))
)
def test_one_cycle_gets_exactly_the_planned_steps(box, ranks, micro, drop_last):
    job = Job(
        box,
        samples=97,
        scheduler=ONE_CYCLE,
        train={"micro_batch_size": micro, "epochs": 5},
        data={"train": {"drop_last": drop_last}},
    )
    rates = [row["lr"] for row in agree(job, ranks).steps()]
    assert len(rates) == (30 if drop_last else 35)
    assert [rates[0], rates[-1]] == pytest.approx([0.05 / 25, 0.05 / 250000])
    assert abs(np.argmax(rates) + 1 - 0.3 * len(rates)) <= 0.5


@pytest.mark.parametrize(
    "change",
    [
        {"optimizer": layer("SGD", lr=0.05, momentum=0.9, nesterov=True, weight_decay=0.01, groups=GROUPS)},
        {"optimizer": layer("SGD", lr=0.05, momentum=0.8, dampening=0.3)},
        {"optimizer": layer("SGD", lr=0.05, groups=[{"params": ["1"], "momentum": 0.5}])},
        {"optimizer": layer("Adam", lr=0.01, betas=[0.8, 0.9], eps=1e-6, weight_decay=0.01)},
        {"optimizer": layer("AdamW", lr=0.01, amsgrad=True)},
        {"scheduler": layer("StepLR", step_size=2, gamma=0.5)},
        {"scheduler": layer("MultiStepLR", milestones=[1, 2], gamma=0.3)},
        {
            "scheduler": layer(
                "MultiStepLR", milestones=[7], interval="step", warmup={"steps": 4, "start_factor": 0.1}
            )
        },
        {"scheduler": layer("ExponentialLR", gamma=0.7)},
        {"scheduler": layer("LinearLR", total_iters=2)},
        {"scheduler": layer("CosineAnnealingLR", eta_min=0.01)},
        {"scheduler": layer("CosineAnnealingLR", T_max=5, interval="step")},
        {
            "scheduler": layer(
                "OneCycleLR", max_lr=0.1, three_phase=True, anneal_strategy="linear", pct_start=0.25
            )
        },
        {
            "scheduler": layer("OneCycleLR", max_lr=[0.01, 0.1], cycle_momentum=False),
            "optimizer": {"groups": GROUPS},
        },
        {
            "scheduler": layer("ReduceLROnPlateau", patience=1, threshold=0.3, cooldown=1, factor=0.5),
            "train": {"epochs": 9},
        },
        {
            "scheduler": layer("ReduceLROnPlateau", mode="max", patience=0, min_lr=0.005),
            "train": {"epochs": 6},
        },
        {"train": {"clip_grad_value": 0.01}},
        {"model": {"frozen": ["1"]}},
        {"loss": layer("CrossEntropyLoss", label_smoothing=0.2)},
        {
            "loss": layer("CrossEntropyLoss", weight=[1.0, 5.0, 0.5, 2.0], ignore_index=2),
            "train": {"micro_batch_size": 3},
        },
    ],
    ids=str,
)
def test_options(box, change):
    agree(Job(box, change))


@pytest.mark.parametrize("loss", ["MSELoss", "L1Loss", "BCEWithLogitsLoss"])
def test_regression(box, loss):
    random = np.random.default_rng(0)
    data = arrays(box, "reals", random.random((50, 192), np.float32), random.random((50, 4), np.float32))
    agree(Job(box, data={"train": data | {"shuffle": False}, "eval": data}, loss=layer(loss)), ranks=3)


NORMALISED = sequential(
    conv(3, 6, padding=1, bias=False),
    layer("BatchNorm2d", num_features=6),
    layer("ReLU", inplace=True),
    layer("MaxPool2d", kernel_size=2),
    layer("Flatten"),
    linear(96, 4),
)


@pytest.mark.parametrize(
    ("ranks", "micro", "unused"), [(1, 16, True), (2, 8, True), (3, 2, False), (4, 4, True)]
)
def test_sync_batch_norm(box, ranks, micro, unused):
    parallel = {"sync_batch_norm": True, "ddp": TINY_BUCKETS | {"find_unused_parameters": unused}}
    job = Job(
        box, model=NORMALISED, optimizer={"lr": 0.02}, train={"micro_batch_size": micro}, parallel=parallel
    )
    agree(job, ranks, round_size=ranks * micro)


@pytest.mark.parametrize("channels_last", [True, False])
def test_every_layer(box, channels_last):
    model = sequential(
        conv(3, 8, padding="same", dilation=2),
        layer("GroupNorm", num_groups=2, num_channels=8),
        layer("SiLU"),
        conv(8, 16, [3, 1], stride=2, padding=[1, 0], groups=2),
        layer("BatchNorm2d", num_features=16, momentum=0.3, eps=1e-3),
        layer("LeakyReLU", negative_slope=0.2),
        layer("PixelShuffle", upscale_factor=2),
        layer("ConvTranspose2d", in_channels=4, out_channels=6, kernel_size=2, stride=2),
        layer("PReLU", num_parameters=6),
        layer("MaxPool2d", kernel_size=3, stride=2, padding=1, ceil_mode=True),
        layer("Upsample", scale_factor=2, mode="bilinear"),
        layer("AvgPool2d", kernel_size=3, stride=2),
        sequential(layer("ELU"), layer("AdaptiveAvgPool2d", output_size=[2, 3]), layer("Dropout2d", p=0)),
        layer("Flatten"),
        layer("LayerNorm", normalized_shape=36),
        layer("GELU", approximate="tanh"),
        layer("Unflatten", dim=1, unflattened_size=[4, 9]),
        layer("BatchNorm1d", num_features=4, affine=False),
        layer("Softmax", dim=2),
        linear(9, 1),
        layer("Sigmoid"),
        layer("Flatten"),
        layer("Identity"),
        layer("LogSoftmax", dim=1),
    )
    agree(Job(box, model=model, train={"channels_last": channels_last}), ranks=1)


def test_resnet(box):
    model = layer("ResNet", depth=8, num_classes=4)
    agree(Job(box, model=model, optimizer={"lr": 0.01}, train={"epochs": 1}), ranks=1)


def test_vision_transformer(box):
    model = layer(
        "VisionTransformer", img_size=8, patch_size=2, embed_dim=24, depth=2, num_heads=3, num_classes=4
    )
    groups = [{"params": ["cls_token", "pos_embed"], "weight_decay": 0}]
    agree(Job(box, model=model, optimizer={"lr": 0.02, "weight_decay": 0.1, "groups": groups}), ranks=3)


def test_tokens(box):
    random = np.random.default_rng(0)
    data = arrays(box, "tokens", random.integers(20, size=(50, 3)), random.integers(4, size=50))
    model = sequential(
        layer("Embedding", num_embeddings=20, embedding_dim=5), layer("Flatten"), linear(15, 4)
    )
    agree(Job(box, data={"train": data | {"shuffle": False}, "eval": data}, model=model))


@pytest.mark.parametrize("shard", ["none", "gradients"])
def test_parameters_unused_on_some_ranks_or_on_all(box, shard):
    random = np.random.default_rng(0)
    inputs = random.random((50, 4), np.float32)
    inputs[[17, 49], 0] = -1
    data = arrays(box, "signs", inputs, random.integers(4, size=50))
    job = Job(
        box,
        worker=TEST_WORKER,
        data={"train": data | {"shuffle": False}, "eval": data},
        model=sequential(layer("Switch", features=4), linear(4, 4)),
        optimizer=layer("AdamW", lr=0.05, weight_decay=0.5),
        train={"micro_batch_size": 3},
        parallel={"shard": shard, "ddp": {"bucket_cap_mb": 0.00001}},
    )
    agree(job, ranks=3)
    strict = job.run("parallel.ddp.find_unused_parameters=false", ranks=2, output="strict", status=2)
    assert "0.negative got no gradient" in strict.text


STUDENT = sequential(
    conv(3, 6, stride=2, padding=1), layer("ReLU", inplace=True), layer("Flatten"), linear(96, 4)
)


@pytest.mark.parametrize("shard", ["none", "parameters"])
def test_distillation_in_stages(box, shard):
    hints = [
        layer("MSELoss", input="model.0", target="teacher.3", factor=0.5),
        layer("ATLoss", input="model.1", target="teacher.3", factor=10),
        layer("ATLoss", input="model.2:input", target="teacher.4:input", mode="paper"),
    ]
    answers = [layer("KDLoss", temperature=3, alpha=0.3), layer("L1Loss", target="teacher", factor=0.1)]
    job = Job(
        box,
        teacher=NORMALISED,
        model=STUDENT,
        parallel={"shard": shard},
        loss=None,
        train={"epochs": None, "micro_batch_size": 3},
        stages=[
            {"epochs": 2, "loss": hints, "frozen": ["3"]},
            {
                "epochs": 2,
                "loss": answers,
                "optimizer": layer("AdamW"),
                "scheduler": layer("OneCycleLR", max_lr=0.01),
            },
        ],
    )
    agree(job, ranks=3)


def test_bf16(box):
    job = Job(box, model=NORMALISED, optimizer={"lr": 0.01}, train={"precision": "bf16"})
    mixed = agree(job, ranks=1, tolerance=5e-3)
    assert mixed.bits() != job.run("train.precision=fp32", output="plain").bits()


@pytest.mark.parametrize("shard", ["none", "optimizer"])
def test_fp16_distillation_skips_together_and_clips_the_unscaled_norm(box, shard):
    job = Job(
        box,
        teacher=NORMALISED,
        model=STUDENT,
        loss=layer("KDLoss", temperature=2, alpha=0.5),
        optimizer=layer("SGD", weight_decay=0.1, groups=[{"params": ["3.bias"], "weight_decay": 0}]),
        scheduler=ONE_CYCLE,
        train={
            "precision": "fp16",
            "micro_batch_size": 1,
            "clip_grad_norm": 0.1,
            "scaler": {
                "init_scale": 1e13,
                "backoff_factor": 1e-5,
                "growth_factor": 1.5,
                "growth_interval": 3,
            },
        },
        parallel={"shard": shard},
    )
    steps = agree(job, ranks=4, tolerance=1e-3).steps()
    assert [row.get("skipped", False) for row in steps] == [True] * 2 + [False] * 10
    assert [row["scale"] for row in steps[:9]] == pytest.approx(
        [1e13, 1e8] + [1000] * 3 + [1500] * 3 + [2250]
    )


@pytest.mark.parametrize(("kind", "shard"), [("bf16", "none"), ("fp16", "gradients")])
def test_16_bit_exchange(box, kind, shard):
    job = Job(box, parallel={"shard": shard, "ddp": TINY_BUCKETS | {"exchange_dtype": kind}})
    narrow = agree(job, tolerance=3e-3)
    assert narrow.bits() != job.run("parallel.ddp.exchange_dtype=fp32", ranks=2, output="wide").bits()


def write_idx(path, array, pack=bytes):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    path.write_bytes(pack(header + array.astype(np.uint8).tobytes()))


def agree_on_data(box, source, inputs, targets, **changes):
    """`inputs` and `targets` are what the engine should make of `source`."""
    features = inputs[0].numel()
    changes = {
        "model": sequential(layer("Flatten"), linear(features, 4)),
        "optimizer": {"lr": 0.01},
    } | changes
    job = Job(box, data={"train": source | {"shuffle": False}, "eval": source}, **changes)
    agree(job, data=dict.fromkeys(["train", "eval"], (inputs, torch.as_tensor(targets))))


def test_idx_plain_and_gzipped(box):
    images, labels = pictures(30, 0)
    write_idx(box.folder / "my images", images[:, 0], gzip.compress)
    write_idx(box.folder / "labels", labels)
    agree_on_data(
        box, layer("idx", images="my images", labels="labels"), torch.tensor(images[:, :1]) / 255, labels
    )


@pytest.mark.parametrize(("kind", "column"), [("cifar10", 0), ("coarse", 0), ("fine", 1)])
def test_cifar(box, kind, column):
    random = np.random.default_rng(0)
    labels = random.integers(4, size=(20, 1 if kind == "cifar10" else 2))
    pixels = random.integers(256, size=(20, 3072))
    records = np.hstack([labels, pixels]).astype(np.uint8)
    records[:12].tofile(box.folder / "1.bin")
    records[12:].tofile(box.folder / "2.bin")
    source = layer("cifar", files=["1.bin", "2.bin"], labels=kind)
    agree_on_data(box, source, torch.tensor(pixels).view(20, 3, 32, 32) / 255, labels[:, column])


def test_numpy_layouts_and_fixed_transforms(box):
    images, labels = pictures(30, 0)
    transforms = [
        layer("Resize", size=[11, 6]),
        layer("Normalize", mean=[0.1, 0.2, 0.3], std=[0.5, 0.6, 0.7]),
        layer("RandomHorizontalFlip", p=1),
        layer("CenterCrop", size=[8, 9]),
    ]
    stored = np.asfortranarray(images.transpose(0, 2, 3, 1) / 255)
    source = arrays(box, "odd", stored, labels.astype(np.int16), layout="NHWC", transforms=transforms)
    resized = functional.interpolate(torch.tensor(images) / 255, (11, 6), mode="bilinear", antialias=True)
    normalised = (resized - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / torch.tensor([0.5, 0.6, 0.7]).view(
        3, 1, 1
    )
    agree_on_data(box, source, functional.pad(normalised.flip(3)[:, :, 2:10], (1, 2)), labels)


def as_tensor(path, mode):
    return torch.tensor(np.atleast_3d(np.array(Image.open(path).convert(mode)))).permute(2, 0, 1) / 255


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize(("channels", "mode"), [(3, "RGB"), (1, "L")])
def test_image_folder_as_people_keep_them(box, channels, mode):
    random = np.random.default_rng(0)
    kinds = {
        "a.png": "RGB",
        "b.PNG": "RGBA",
        "c.png": "L",
        "d.png": "LA",
        "e.png": "P",
        "f.png": "1",
        "g.JPG": "L",
    }
    if channels == 3:
        kinds |= {"h.jpeg": "RGB", "i.jpg": "CMYK", "nested/j k.png": "RGB"}
    paths = []
    for label in ("ant", "ant lion", "bee"):
        for name, kind in kinds.items():
            paths.append(box.write(f"my photos/{label}/{name}", ""))
            Image.fromarray(random.integers(256, size=(6, 5, 4), dtype=np.uint8)).convert(kind).save(
                paths[-1]
            )
    for stray in ("README.txt", "cover.png", "ant/notes.txt", "ant/._a.png", ".ipynb_checkpoints/a.png"):
        box.write(f"my photos/{stray}", "not an image")
    paths.sort(key=str)
    labels = [["ant", "ant lion", "bee"].index(path.relative_to(box.folder).parts[1]) for path in paths]
    inputs = torch.stack([as_tensor(path, mode) for path in paths])
    agree_on_data(box, layer("image_folder", root="my photos", channels=channels), inputs, labels)


def test_paired_folders_crop_and_flip_together(box):
    small = pictures(6, 0)[0]
    for index, image in enumerate(small.transpose(0, 2, 3, 1)):
        Image.fromarray(image).save(box.write(f"small/{index}.png", ""))
        Image.fromarray(image.repeat(2, 0).repeat(2, 1)).save(box.write(f"large/{index}.PNG", ""))
    source = layer("paired_folders", inputs="small", targets="large")
    model = sequential(layer("Upsample", scale_factor=2), layer("PReLU"))
    moves = [layer("RandomCrop", size=5, padding=2), layer("RandomHorizontalFlip")]
    job = Job(
        box, data={"train": source | {"transforms": moves}, "eval": None}, model=model, loss=layer("L1Loss")
    )
    assert [row["loss"] for row in job.run(output="moved").steps()] == [0, 0, 0]

    model = sequential(conv(3, 12, padding=1), layer("PixelShuffle", upscale_factor=2))
    inputs = torch.tensor(small) / 255
    agree_on_data(
        box,
        source,
        inputs,
        functional.interpolate(inputs, scale_factor=2),
        model=model,
        loss=layer("MSELoss"),
    )


def test_pytorch_gets_the_demo_accuracy_from_its_weights(box):
    path = ROOT / "configs" / "fashion-mnist.yaml"
    result = box.launch("--nproc-per-node", 2, path, env={"CUDA_VISIBLE_DEVICES": ""})
    (folder,) = (box.folder / "runs").iterdir()
    final = Output(folder, "").evaluations()[-1]
    assert final["accuracy"] >= 0.82
    assert "identical on all ranks" in result.stdout

    model = build_model(yaml.safe_load(path.read_text())["model"]).eval()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    images, labels = (
        torch.tensor(np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header))
        for file, header in zip(sorted(path.parent.glob("data/fashion-mnist/t10k-*")), (16, 8), strict=True)
    )
    right = (model(images.view(-1, 1, 28, 28) / 255).argmax(1) == labels).sum().item()
    assert (right / len(labels), len(labels)) == (final["accuracy"], final["samples"])
