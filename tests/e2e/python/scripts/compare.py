"""Trains each case with dtrain.fit and in plain PyTorch, and fails unless they agree. usage: compare.py SHARD..."""

import copy
import json
import sys

import dtrain
import parts
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate

BATCH, EPOCHS = 7, 2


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


def train_plainly(model, data, loss_of):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3), []
    for _ in range(EPOCHS):
        for batch in torch.utils.data.DataLoader(data["type"], BATCH, collate_fn=data.get("collate")):
            optimizer.zero_grad()
            losses.append(loss_of(model, batch))
            losses[-1].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
    return torch.stack(losses).detach()


for case in (
    language,
    padded_for_a_built_in_loss,
    sync_batch_norm_and_weighted_classes,
    inner_modules_and_a_teacher_on_the_output,
):
    for shard in sys.argv[1:]:
        torch.manual_seed(0)
        model, job, loss_of = case()
        expected = copy.deepcopy(model)
        data = job["data"]["train"]
        data = job["data"]["train"] = {
            **(data if isinstance(data, dict) else {"type": data}),
            "shuffle": False,
        }
        losses = train_plainly(expected, data, loss_of)
        job["train"] = {
            "epochs": EPOCHS,
            "global_batch_size": BATCH,
            "log_every": 1,
            "clip_grad_norm": 0.5,
        } | job.get("train", {})
        job["parallel"] = {
            "shard": shard,
            "process_group": {"backend": "gloo" if torch.cuda.is_available() else "auto"},
        } | job.get("parallel", {})
        optimizer = {"type": "AdamW", "lr": 0.01, "eps": 1e-3}
        result = dtrain.fit(model=model, optimizer=optimizer, output=f"{case.__name__}-{shard}", **job)

        rows = map(json.loads, (result.output / "metrics.jsonl").read_text().splitlines())
        close = {
            "atol": 2e-5,
            "rtol": 1e-4,
            "check_device": False,
            "msg": lambda text: f"{case.__name__}, {shard}: {text}",
        }  # noqa: B023
        torch.testing.assert_close(
            torch.tensor([row["loss"] for row in rows if "loss" in row]), losses, **close
        )
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), **close)
        if "eval" in job["data"]:
            batch = parts.pad(list(job["data"]["eval"]))
            output, labels = expected.eval()(batch["tokens"], batch["labels"]), batch["labels"][:, 1:]
            right = (output["logits"][:, :-1].argmax(2) == labels).sum() / (labels >= 0).sum()
            scores = torch.tensor([result.metrics["loss"], result.metrics["accuracy"]])
            torch.testing.assert_close(scores, torch.stack([output["loss"], right]), **close)
        print("agrees:", case.__name__, shard)
