"""dtrain.fit in one process: what it takes, what it gives back, and what it refuses."""

import copy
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


def test_other_data_is_another_job():
    data = parts.Pictures()
    first = fit(data={"train": data}).output
    assert fit(data={"train": copy.deepcopy(data)}).output == first
    data.images[9, 0, 0, 0] += 1
    assert fit(data={"train": data}).output != first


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
        ({"loss": nn.CrossEntropyLoss(reduction="sum")}, "its reduction is sum"),
        ({"loss": {"type": "MSELoss", "input": "model.feature"}}, "did you mean model.features"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "the engine runs its own"),
        ({"parallel": {"shard": "parameters", "blocks": "body"}}, '"body" matches no module'),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(dtrain.JobError, match=message):
        fit(**changes)


def test_a_parameter_that_is_used_outside_its_block_is_an_error():
    with pytest.raises(RuntimeError, match="a parameter of features.0 was used outside its calls"):
        fit(model=Reaching, parallel={"shard": "parameters"})
