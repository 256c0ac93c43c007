"""dtrain.fit in one process: what it takes, what it gives back, and what it refuses."""

import contextlib
import os
import signal
import sys

import parts
import pytest
import torch
from harness import ENGINE, ROOT
from safetensors.torch import load_file
from torch import nn

sys.path.insert(0, str(ROOT / "lib/python"))
import dtrain  # noqa: E402


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DTRAIN_ENGINE", str(ENGINE.parent))


def fit(**changes):
    job = {
        "model": parts.plain_convolutions,
        "data": {"train": parts.Pictures()},
        "loss": {"type": "CrossEntropyLoss"},
        "optimizer": {"type": "SGD", "lr": 0.1},
        "train": {"epochs": 1, "global_batch_size": 8},
    }
    return dtrain.fit(**job | changes)


def test_the_script_goes_on_as_it_was():
    model, handler = parts.Convolutions().eval(), signal.getsignal(signal.SIGINT)
    result = fit(
        model={"type": model, "frozen": "head"}, data={"train": parts.Pictures(), "eval": {"split": 0.25}}
    )
    assert (result.model, result.steps, sorted(result.metrics)) == (model, 2, ["accuracy", "loss"])
    assert not model.training and all(each.requires_grad for each in model.parameters())
    torch.testing.assert_close(load_file(result.output / "model.safetensors"), dict(model.state_dict()))
    model(torch.rand(2, 3, 6, 6)).sum().backward()
    assert all(each.grad is not None for each in model.parameters())
    assert handler is signal.default_int_handler
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    with pytest.raises(ChildProcessError):
        os.wait()


def test_each_call_trains():
    model = parts.plain_convolutions()
    assert fit(model=model).output != fit(model=model).output


def smoothed(by):
    return lambda output, target: nn.functional.cross_entropy(output, target, label_smoothing=by)


def with_a_pixel(value):
    data = parts.Pictures()
    data.images[9, 0, 0, 0] = value
    return data


@pytest.mark.parametrize(
    "variant",
    [
        lambda n: {"data": {"train": with_a_pixel(n)}},
        lambda n: {"data": {"train": torch.utils.data.Subset(parts.Pictures(), range(n, n + 8))}},
        lambda n: {"loss": smoothed(n / 10)},
        lambda n: {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 1, 1, 1 + n]))},
        lambda n: {"model": lambda: parts.Convolutions(lambda _: nn.LeakyReLU(n / 10))},
    ],
)
def test_other_objects_are_another_job(variant):
    fit(output="out", **variant(1))
    fit(output="out", **variant(1))
    with pytest.raises(dtrain.JobError, match="holds a different job"):
        fit(output="out", **variant(2))


class Masking(parts.Language):
    def __init__(self, idiom):
        super().__init__()
        self.idiom = idiom

    def forward(self, tokens, mask):
        scores, labels = super().forward(tokens)["logits"][:, :-1], tokens[:, 1:]
        if self.idiom == "select":
            return nn.functional.cross_entropy(scores[labels != 0], labels[labels != 0])
        counted = (labels != 0) if self.idiom == "compare" else mask[:, 1:].float()
        return (
            nn.functional.cross_entropy(scores.mT, labels, reduction="none") * counted
        ).sum() / counted.sum()


@pytest.mark.parametrize("idiom", ["select", "compare", "mask"])
def test_a_loss_that_masks_by_hand_does_not_depend_on_the_split(idiom):
    def collate(samples):
        tokens = parts.pad(samples)["tokens"]
        return {"tokens": tokens, "mask": (tokens % 3 > 0) | (torch.arange(tokens.shape[1]) == 1)}

    def train(micro_batch):
        train = {"epochs": 1, "global_batch_size": 8, "micro_batch_size": micro_batch}
        data = {"train": {"type": parts.Sentences(), "collate": collate}}
        return fit(
            model={"type": Masking, "idiom": idiom}, data=data, loss=None, train=train
        ).model.state_dict()

    torch.testing.assert_close(train(8), train(3))


@pytest.mark.parametrize("shard", ["none", "parameters"])
def test_torch_compile(shard):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    compiled = fit(
        model=lambda: torch.compile(parts.plain_convolutions(), backend=backend), parallel={"shard": shard}
    )
    torch.testing.assert_close(
        load_file(compiled.output / "model.safetensors"), dict(fit().model.state_dict())
    )
    assert graphs


def test_augmentation_does_not_depend_on_who_loads():
    def train(output, threads, micro_batch):
        data = {"train": parts.Pictures(noise=1), "threads": threads}
        train = {"epochs": 2, "global_batch_size": 8, "micro_batch_size": micro_batch}
        return fit(data=data, train=train, output=output).model.state_dict()

    torch.testing.assert_close(train("alone", 0, 8), train("processes", 3, 3))


def test_built_in_and_python_transforms_mix():
    def train(output, *transforms):
        data = {"train": {"type": parts.Pictures(), "transforms": transforms}}
        return fit(data=data, output=output).model.state_dict()

    built_in = train("built-in", torch.sqrt, {"type": "Normalize", "mean": 0.5, "std": 0.25})
    torch.testing.assert_close(built_in, train("python", lambda image: image.sqrt() * 4 - 2))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("shardings", [("none", "parameters"), ("parameters", "none")])
def test_a_checkpoint_resumes_under_another_sharding(shardings, precision):
    def train(output, shard, epochs):
        job = {
            "model": parts.Language,
            "data": {"train": {"type": parts.Sentences(), "collate": parts.pad}},
            "optimizer": {"type": "AdamW"},
            "train": {"epochs": epochs, "global_batch_size": 8, "precision": precision},
        }
        return dtrain.fit(**job, parallel={"shard": shard}, output=output).model.state_dict()

    train("resumed", shardings[0], 1)
    torch.testing.assert_close(train("resumed", shardings[1], 2), train("unbroken", "none", 2))


def test_autocast_s_copies_of_sharded_weights_are_released_too():
    held = []

    def has_memory(tensor):
        with contextlib.suppress(RuntimeError):
            return tensor.untyped_storage().data_ptr() != 0

    class Stack(nn.Sequential):
        def forward(self, images):
            saved = []
            with torch.autograd.graph.saved_tensors_hooks(
                lambda each: saved.append(each) or each, lambda each: each
            ):
                output = super().forward(images.flatten(1))
            held[:] = [bool(has_memory(each)) for each in saved if each.shape == (9, 9)]
            saved.clear()
            return output

    def train(shard):
        def model():
            return Stack(nn.Linear(108, 9), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 9), nn.Linear(9, 4))

        settings = {"epochs": 2, "global_batch_size": 8, "precision": "bf16"}
        return fit(model=model, train=settings, parallel={"shard": shard}).model.state_dict()

    expected = train("none")
    assert held == [True, True]
    torch.testing.assert_close(train("parameters"), expected)
    assert held == [False, False]


def test_a_damaged_shard_falls_back_to_the_checkpoint_before():
    job = {"parallel": {"shard": "parameters"}, "checkpoint": {"every_steps": 1, "keep": 2}, "output": "out"}
    first = fit(**job)
    older, newer = sorted(first.output.glob("checkpoints/*/rank-0-of-1.safetensors"))
    newer.write_bytes(newer.read_bytes()[:-4] + b"oops")
    torch.testing.assert_close(fit(**job).model.state_dict(), first.model.state_dict())
    assert older.exists() and not newer.exists()


def test_the_script_s_own_exception_comes_back():
    class Failing(parts.Convolutions):
        def forward(self, images):
            return {}["missing"] if self.training else super().forward(images)

    with pytest.raises(KeyError, match="missing") as caught:
        fit(model=Failing)
    assert caught.traceback[-1].name == "forward"


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(parts.Pictures())


class Reaching(parts.Convolutions):
    def forward(self, images):
        return super().forward(images) + self.features[0].weight.sum()


class Replacing(parts.Convolutions):
    def forward(self, images):
        self.head.weight.data = self.head.weight.data.clamp(-1, 1)
        return super().forward(images)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"train": Stream()}}, r"test_fit.py:\d+: data.train: Stream is a stream"),
        ({"data": {"train": torch.utils.data.DataLoader([1])}}, "is a DataLoader"),
        ({"model": parts.Language, "data": {"train": parts.Sentences()}}, "Give the data set a collate"),
        ({"model": {"type": "parts.Convolution"}}, "cannot find parts.Convolution"),
        ({"model": {"type": "nowhere.Net"}}, "there is no module nowhere"),
        ({"model": parts.Convolutions().bfloat16()}, "Build the model in fp32"),
        ({"model": parts.Convolutions(nn.SyncBatchNorm)}, "sync_batch_norm: the model has a SyncBatchNorm"),
        ({"model": Replacing}, "replaced the data of head.weight"),
        ({"loss": None}, "holds no loss"),
        ({"loss": lambda *pair: nn.functional.cross_entropy(*pair, reduction="sum")}, "the loss is a sum"),
        ({"loss": nn.CrossEntropyLoss(reduction="sum")}, "its reduction is sum"),
        ({"loss": {"type": "MSELoss", "input": "model.feature"}}, "did you mean model.features"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "the engine runs its own"),
        ({"parallel": {"shard": "parameters", "blocks": "body"}}, '"body" matches no module'),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(dtrain.JobError, match=message):
        fit(**changes)


class Meddling(nn.Module):
    def __init__(self, does):
        super().__init__()
        self.first, self.layers = nn.Linear(108, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.does = does
        if does == "write in a block":
            self.layers[1].register_forward_pre_hook(lambda layer, _: self.meddle(layer))

    def meddle(self, layer):
        if self.training:
            layer.weight.data[2, 1] += 1

    def forward(self, images):
        values = self.first(images.flatten(1))
        output = self.layers(values)
        if self.training and self.does == "write":
            self.meddle(self.first)
        if self.training and self.does == "replace":
            self.first.bias.data = self.first.bias / 2
        if self.training and self.does == "penalty":
            return output + torch.autograd.grad(output.sum(), values, create_graph=True)[0]
        return torch.vmap(self.layers)(values) if self.does == "vmap" else output


@pytest.mark.parametrize(
    ("does", "message"),
    [
        ("write", "a call of the model changes a parameter"),
        ("replace", "a call of the model changes a parameter"),
        ("write in a block", "a call of layers.1 changes a parameter"),
        ("penalty", "takes gradients through the blocks layers.1 and layers.0"),
        ("vmap", "layers.0 is called under vmap"),
    ],
)
def test_what_sharding_would_get_wrong_is_refused(does, message):
    with pytest.raises((dtrain.JobError, RuntimeError), match=message):
        fit(model=Meddling(does), parallel={"shard": "parameters"})


def test_a_parameter_that_is_used_outside_its_block_is_an_error():
    with pytest.raises(RuntimeError, match="a parameter of features.0 was used outside its calls"):
        fit(model=Reaching, parallel={"shard": "parameters"})
