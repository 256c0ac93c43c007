"""Compares models that are hard to train with PyTorch. usage: compare.py SHARD..."""

import copy
import sys

import parts
import torch
from reference import compare
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate


def language():
    job = {"data": {"train": {"type": parts.Sentences(), "collate": parts.pad}, "eval": parts.Sentences(9)}}
    return parts.Language(), job, lambda model, batch: model(batch["tokens"], batch["labels"])["loss"]


def padded_for_a_built_in_loss():
    def collate(samples):
        batch = parts.pad(samples)
        return batch["tokens"][:, :-1], batch["labels"][:, 1:]

    job = {
        "data": {"train": {"type": parts.Sentences(), "collate": collate}},
        "loss": {"type": "CrossEntropyLoss"},
    }
    return (
        parts.Language(),
        job,
        lambda model, batch: functional.cross_entropy(model(batch[0])["logits"].mT, batch[1]),
    )


def sync_batch_norm_and_weighted_classes():
    loss = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2, 3, 0.5]))
    job = {"data": {"train": parts.Pictures(24)}, "loss": loss, "parallel": {"sync_batch_norm": True}}
    return parts.Convolutions(), job, lambda model, batch: loss(model(batch[0]), batch[1])


def inner_modules_and_a_teacher_on_the_output():
    teacher = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))

    def collate(samples):
        images, labels = default_collate(samples)
        return images, functional.one_hot(labels, 4).float()

    def energy(features, _target):
        return features.square().mean()

    def loss(model, batch):
        inner = teacher[:2]
        perceptual = functional.l1_loss(inner(model(batch[0])), inner(batch[1]))
        return perceptual + 0.5 * energy(model.features[0](batch[0]), None)

    job = {
        "data": {"train": {"type": parts.Pictures(), "collate": collate}},
        "teacher": copy.deepcopy(teacher),
        "loss": [
            {"type": "L1Loss", "input": "teacher(model).1", "target": "teacher(labels).1"},
            {"type": energy, "input": "model.features.0", "factor": 0.5},
        ],
        "train": {"micro_batch_size": 2},
    }
    return parts.plain_convolutions(), job, loss


def large_enough_for_the_engine_s_kernels():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 128, 3, 2, 1))
            self.linear = nn.Linear(128, 1024)

        def forward(self, images):
            tokens = self.linear(self.layers(images).flatten(2).mT)
            return (tokens.mT @ tokens)[:, :4, :16].sum(2)

    job = {"data": {"train": parts.Pictures(8)}, "loss": functional.cross_entropy}
    return Net(), job, lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1])


for case in (
    padded_for_a_built_in_loss,
    sync_batch_norm_and_weighted_classes,
    inner_modules_and_a_teacher_on_the_output,
    large_enough_for_the_engine_s_kernels,
    language,
):
    torch.manual_seed(0)
    model, job, loss_of = case()
    expected, results = compare(case.__name__, sys.argv[1:], model, job, loss_of, steps=6)

batch = parts.pad(list(job["data"]["eval"]))
output, labels = expected.eval()(batch["tokens"], batch["labels"]), batch["labels"][:, 1:]
accuracy = (output["logits"][:, :-1].argmax(2) == labels).sum() / (labels >= 0).sum()
for result in results:
    scores = torch.tensor([result.metrics["loss"], result.metrics["accuracy"]])
    torch.testing.assert_close(scores, torch.stack([output["loss"], accuracy]), atol=1e-4, rtol=0)
