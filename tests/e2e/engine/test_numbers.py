"""Is it PyTorch's number? Losses and metrics, over shapes, types, ignored labels and workers."""

import random

import numpy as np
import pytest
import torch
from harness import variant
from jobs import Job, arrays, conv, layer, linear, sequential
from reference import Reference
from safetensors.torch import save_file
from torch.nn import functional
from torch_models import build_model


def agree(box, inputs, targets, ranks=2, class_axis=1, fed=None, **changes):
    """`fed` is what the model should get for `inputs`, where that is not as the manual's first rule has it."""
    data = arrays(box, "case", inputs, targets, **changes.pop("source", {}))
    job = Job(box, data={"train": data | {"shuffle": False}, "eval": data}, **changes)
    pair = tuple(torch.from_numpy(np.ascontiguousarray(column)) for column in fed or (inputs, targets))
    reference = Reference(job, dict.fromkeys(["train", "eval"], pair), class_axis=class_axis).train()
    output = job.run(ranks=ranks)
    reference.assert_matches(output)
    return output


def language_model(vocabulary, **options):
    return sequential(
        layer("Embedding", num_embeddings=vocabulary, embedding_dim=5, **options), linear(5, vocabulary)
    )


def channels_model(vocabulary, length):
    """From [B, T] to [B, C, T]."""
    return sequential(
        layer("Embedding", num_embeddings=vocabulary, embedding_dim=3),
        layer("Flatten"),
        linear(3 * length, vocabulary * length),
        layer("Unflatten", dim=1, unflattened_size=[vocabulary, length]),
    )


def random_case(chance, numbers):
    """A model, inputs, the shape of one sample's output, and its class axis."""
    count, classes, length = chance.randint(5, 23), chance.choice([2, 3, 7, 11]), chance.choice([4, 5, 6])
    middle = chance.choice(
        [layer("Tanh"), layer("GELU"), layer("SiLU"), layer("ELU"), layer("PReLU"), layer("Softmax", dim=-1)]
    )
    form = chance.choice(["table", "last", "channels", "pixels"])
    if form == "table":
        model = sequential(linear(4, 6), layer("LayerNorm", normalized_shape=6), middle, linear(6, classes))
        return model, numbers.normal(size=(count, 4)), (classes,), 1
    if form == "pixels":
        norm = layer("GroupNorm", num_groups=2, num_channels=4)
        model = sequential(conv(2, 4, padding=1), norm, middle, conv(4, classes, 1))
        return model, numbers.normal(size=(count, 2, length, 4)), (classes, length, 4), 1
    tokens = numbers.integers(classes, size=(count, length))
    if form == "channels":
        return channels_model(classes, length), tokens, (classes, length), 1
    embedding, head = language_model(classes, padding_idx=chance.choice([None, 0, -1]))["layers"]
    return sequential(embedding, middle, head), tokens, (length, classes), 2


def random_loss(chance, numbers, count, shape, axis):
    """A loss, and targets for it."""
    kind = chance.choice(["labels"] * 4 + ["probabilities", "BCEWithLogitsLoss", "MSELoss", "L1Loss"])
    if kind.endswith("Loss"):
        return layer(kind), numbers.integers(2, size=(count, *shape)).astype(float)
    classes = shape[axis - 1]
    loss = layer("CrossEntropyLoss", label_smoothing=chance.choice([0, 0.1]))
    if chance.random() < 0.4:
        loss["weight"] = [chance.uniform(0.2, 3) for _ in range(classes)]
    if kind == "probabilities":
        return loss, torch.tensor(numbers.normal(size=(count, *shape))).softmax(axis).numpy()
    labels = numbers.integers(classes, size=(count, *shape[: axis - 1], *shape[axis:]))
    ignored = chance.choice([None, 0, classes - 1, -100, 100])
    if ignored is not None:
        loss["ignore_index"] = ignored
        labels[numbers.random(labels.shape) < 0.3] = ignored
        labels[::4] = 1 - (ignored == 1)  # PyTorch has no mean for a batch in which no label counts.
    return loss, labels


def stored(chance, array, bytes_allowed):
    """The array in one of the types that a file may have, and what the model should make of it."""
    if array.dtype.kind == "f":
        array = array.astype(chance.choice(["f2", "f4", "f8", ">f4", ">f8"]))
        return array, array.astype(np.float32)
    unsigned = ["u2", ">u4", "u8", *(["u1"] if bytes_allowed else [])] if array.min() >= 0 else []
    return array.astype(chance.choice(["i1", "i2", ">i2", "i4", "i8", *unsigned])), array


@pytest.mark.parametrize("seed", [*range(24), *map(variant, range(24, 48))])
def test_a_random_job_gives_the_numbers_of_pytorch(box, seed):
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    model, inputs, shape, axis = random_case(chance, numbers)
    loss, targets = random_loss(chance, numbers, len(inputs), shape, axis)
    (inputs, fed_inputs), (targets, fed_targets) = (
        stored(chance, inputs, True),
        stored(chance, targets, targets.ndim < 4),
    )
    agree(
        box,
        inputs,
        targets,
        ranks=chance.randint(1, 4),
        class_axis=axis,
        fed=(fed_inputs, fed_targets),
        model=model,
        loss=loss,
        train={
            "epochs": 2,
            "global_batch_size": chance.choice([4, 8, 12]),
            "micro_batch_size": chance.randint(1, 5),
        },
        parallel={"shard": chance.choice(["none", "optimizer", "gradients"])},
    )


TOKENS = np.random.default_rng(0).integers(7, size=(20, 5))


def test_an_ignored_label_is_no_mistake(box):
    job = Job(
        box,
        model=sequential(linear(2, 2)),
        loss=layer("CrossEntropyLoss", ignore_index=0),
        optimizer={"lr": 0},
    )
    data = arrays(box, "half", np.ones((10, 2), np.float32), np.arange(10) % 2)
    job.spec["data"] = {"train": data, "eval": data}
    save_file(
        {"0.weight": torch.zeros(2, 2), "0.bias": torch.tensor([0.0, 1])}, box.folder / "ones.safetensors"
    )
    assert job.run("model.weights=ones.safetensors").evaluations()[-1]["accuracy"] == 1


def test_labels_are_ignored_where_the_target_is_the_input(box):
    loss = layer("CrossEntropyLoss", target="inputs", ignore_index=0)
    agree(
        box,
        TOKENS,
        np.zeros(20, np.int64),
        model=channels_model(7, 5),
        loss=loss,
        train={"micro_batch_size": 3},
    )


@pytest.mark.parametrize("targets", [TOKENS[::-1], TOKENS[:, 0]], ids=["labelled", "unlabelled"])
def test_distillation_of_tokens_is_over_the_vocabulary(box, targets):
    loss = layer("KDLoss", temperature=2, alpha=0.5 if targets.ndim == 2 else 0)
    agree(box, TOKENS, targets, class_axis=2, model=language_model(7), teacher=language_model(7), loss=loss)


@pytest.mark.parametrize("axis", [1, -1])
def test_shapes_that_leave_the_class_axis_open_need_it_said(box, axis):
    tokens = TOKENS % 5
    data = arrays(box, "square", tokens, tokens[::-1])
    job = Job(box, data={"train": data, "eval": None}, model=language_model(5))
    assert "Set class_axis to 1 or to -1" in job.check(status=2)
    assert "no such axis" in job.check("loss.class_axis=3", status=2)
    loss = layer("CrossEntropyLoss", class_axis=axis)
    agree(box, tokens, tokens[::-1], class_axis=axis, model=language_model(5), loss=loss)


def test_bytes_are_tokens_for_an_embedding(box):
    as_bytes = TOKENS.astype(np.uint8)
    agree(box, as_bytes, as_bytes[::-1], class_axis=2, fed=(TOKENS, TOKENS[::-1]), model=language_model(7))


def test_a_token_past_the_embedding_is_named_and_not_retried(box):
    tokens = TOKENS.copy()
    tokens[9, 2] = 7
    job = Job(box, data={"train": arrays(box, "past", tokens, TOKENS), "eval": None}, model=language_model(7))
    assert "raise num_embeddings" in " ".join(job.run(flags=["--max-restarts", 2], status=2).text.split())


@pytest.mark.parametrize(("largest", "scaled"), [(1, False), (1, True), (255, None)])
def test_byte_masks_are_asked_about_and_pictures_are_scaled(box, largest, scaled):
    numbers = np.random.default_rng(0)
    images = numbers.integers(256, size=(10, 3, 4, 4), dtype=np.uint8)
    masks = numbers.integers(2, size=(10, 1, 4, 4), dtype=np.uint8) * largest
    parts = {"model": sequential(conv(3, 1, 1)), "loss": layer("BCEWithLogitsLoss")}
    if scaled is not None:
        job = Job(box, data={"train": arrays(box, "masks", images, masks), "eval": None}, **parts)
        assert "data.train.scale_targets: the targets hold only small numbers" in job.check(status=2)
    fed = np.float32(images / 255), np.float32(masks / (1 if scaled is False else 255))
    agree(box, images, masks, fed=fed, source={} if scaled is None else {"scale_targets": scaled}, **parts)


@pytest.mark.parametrize(
    "labels", [np.uint8([1, 1, 1, 2]), np.float32([1, 1, -1, 1]), np.uint8([[0], [0], [255], [0]])]
)
def test_binary_targets_outside_0_to_1_are_refused(box, labels):
    data = arrays(box, "signs", np.ones((4, 2), np.float32), labels)
    job = Job(box, data={"train": data, "eval": None}, model=linear(2, 1), loss=layer("BCEWithLogitsLoss"))
    assert "should be from 0 to 1" in job.check(status=2)


def test_masks_with_a_channel_are_labels(box):
    numbers = np.random.default_rng(0)
    images, masks = (
        numbers.random((10, 3, 4, 4), np.float32),
        numbers.integers(3, size=(10, 1, 4, 4), dtype=np.uint8),
    )
    parts = {"model": sequential(conv(3, 3, 1)), "loss": layer("CrossEntropyLoss", ignore_index=2)}
    agree(box, images, masks, fed=(images, np.int64(masks[:, 0])), source={"scale_targets": False}, **parts)


def test_outputs_that_are_not_numbers_have_no_accuracy(box):
    job = Job(box, checkpoint={"best": "accuracy"}, output="out")
    np.save(box.folder / "eval-inputs.npy", np.full((23, 192), np.nan, np.float32))
    output = job.run()
    assert output.evaluations()[-1] == {"loss": None, "samples": 23}
    assert "loss is not a number" in output.text and "there is no best.safetensors" in output.text
    assert "not a number" in box.run("eval", "job.json", status=1).stderr
    assert (
        "eval-inputs.npy[0] is not a number"
        in box.run("predict", "job.json", "eval-inputs.npy", status=2).stderr
    )


def test_evaluation_data_in_another_layout_or_scale_is_pointed_out(box):
    job = Job(box)
    assert "data.eval is not read as data.train is" in job.check("data.eval.scale_inputs=false")
    assert "check their layout" in job.check("data.eval.layout=NHWC")


def test_the_plan_says_what_becomes_of_bytes(box):
    job = Job(box)
    assert "the inputs are bytes, divided by 255" in job.check()
    assert "the inputs are bytes, kept as they are" in job.check("data.train.scale_inputs=false")


@pytest.mark.parametrize(("ranks", "channels_last"), [(1, True), (1, False), (2, True)])
def test_what_none_means_to_pytorch(box, ranks, channels_last):
    model = sequential(
        conv(3, 4, bias=False),
        layer("BatchNorm2d", num_features=4, momentum=None),
        layer("MaxPool2d", kernel_size=2, stride=None),
        layer("Upsample", scale_factor=2, mode="bilinear", align_corners=None),
        layer("AdaptiveAvgPool2d", output_size=[None, 2]),
        layer("Flatten"),
        linear(48, 4),
    )
    job = Job(box, model=model, train={"channels_last": channels_last}, parallel={"sync_batch_norm": True})
    Reference(job).train().assert_matches(job.run(ranks=ranks))


def test_images_have_a_psnr_only_in_the_unit_range(box):
    images = np.random.default_rng(0).random((10, 3, 4, 4), np.float32)
    parts = {"model": sequential(conv(3, 3, 1)), "loss": layer("L1Loss"), "checkpoint": {"best": "psnr"}}
    assert "PSNR" in agree(box, images, images[::-1], **parts).text
    job = Job(box, data=dict.fromkeys(["train", "eval"], arrays(box, "wide", images, images * 255)), **parts)
    assert "this job has no psnr; its loss and data give loss" in job.check(status=2)


def test_a_normalize_that_only_training_has_is_pointed_out(box):
    normalize = layer("Normalize", mean=0.5, std=0.25)
    job = Job(box, data={"train": {"transforms": [normalize]}})
    words = "data.eval has no Normalize, but data.train has Normalize(mean [0.5], std [0.25])"
    assert words in job.check() and words in job.run().text
    job.spec["data"]["eval"]["transforms"] = [normalize | {"mean": [0.5] * 3}]
    assert "Note" not in job.check()


@pytest.mark.parametrize(("dtype", "length"), [("uint16", 5), ("uint8", 7), ("int64", 1)])
def test_a_token_file_is_cut_into_samples_and_their_successors(box, dtype, length):
    text = np.random.default_rng(0).integers(7, size=20 * length + 1 + length // 2)
    text.astype(dtype).tofile(box.folder / "text.bin")
    source = layer("tokens", file="text.bin", dtype=dtype, sequence_length=length)
    job = Job(box, data={"train": source | {"shuffle": False}, "eval": source}, model=language_model(7))
    pair = tuple(torch.tensor(text[start : start + 20 * length]).view(20, length) for start in (0, 1))
    reference = Reference(job, dict.fromkeys(["train", "eval"], pair), class_axis=2).train()
    output = job.run(ranks=3)
    reference.assert_matches(output)

    model = build_model({key: job.spec["model"][key] for key in ("type", "layers")})
    model.load_state_dict({name: torch.tensor(array) for name, array in output.weights().items()})
    loss = functional.cross_entropy(model(pair[0]).flatten(0, 1), pair[1].flatten())
    assert output.evaluations()[-1]["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-5)
