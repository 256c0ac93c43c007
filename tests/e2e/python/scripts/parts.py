"""Models, data and losses with what makes real ones hard to train. $FAULT makes one fail."""

import collections
import ctypes
import os
import random
import signal
import time

import numpy
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

PASSES = collections.Counter()
# os.environ does not show a new attempt to a worker that has survived.
getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))


if "STAND_IN_GPUS" in os.environ:
    import stand_in  # noqa: F401


def fault(place):
    """$FAULT is "PLACE ACTION RANK COUNT", and acts in the first attempt. $KILLS has a rank and a count for each."""
    attempt, rank = int(getenv(b"DTRAIN_ATTEMPT") or 0), os.environ.get("RANK", "0")
    faults = [os.environ["FAULT"]] if "FAULT" in os.environ else []
    faults = faults or [f"forward kill {each}" for each in os.environ.get("KILLS", "").split(",") if each]
    if attempt >= len(faults) or not faults[attempt].startswith(place):
        return
    _, action, victim, count = faults[attempt].split()
    PASSES[attempt] += 1
    if victim != rank or PASSES[attempt] != int(count):
        return
    if action == "raise":
        raise ValueError("a fault on purpose")
    os.kill(os.getpid(), signal.SIGKILL) if action == "kill" else time.sleep(1000)


class Sentences(torch.utils.data.Dataset):
    """Of 2 to 9 tokens. Every fifth has no label that counts."""

    def __init__(self, size=22):
        generator = torch.Generator().manual_seed(size)
        self.rows = [torch.randint(1, 13, (2 + i * 3 % 8,), generator=generator) for i in range(size)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return {
            "tokens": row,
            "labels": row if index % 5 != 4 else torch.full_like(row, -100),
            "note": "text",
        }


def pad(samples):
    def column(key, value):
        return nn.utils.rnn.pad_sequence([each[key] for each in samples], True, value)

    return {
        "tokens": column("tokens", 0),
        "labels": column("labels", -100),
        "note": [each["note"] for each in samples],
    }


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.linear, self.dropout = nn.LayerNorm(8), nn.Linear(8, 8), nn.Dropout(dropout)
        self.base = nn.Parameter(torch.randn(8, 8) / 3, requires_grad=False)

    def forward(self, values):
        return values + self.dropout(self.linear(self.norm(values) @ self.base).tanh())


class Language(nn.Module):
    """It has tied, frozen and unused weights, activation checkpointing, and a buffer that it replaces."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding, self.head = nn.Embedding(13, 8), nn.Linear(8, 13, bias=False)
        self.head.weight = self.embedding.weight
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(3))
        self.unused = nn.Linear(2, 2)
        self.register_buffer("calls", torch.zeros(()))
        self.noisy = dropout > 0

    def forward(self, tokens, labels=None):
        values = self.blocks[0](self.embedding(tokens))
        if self.training:
            fault("forward")
            self.calls = self.calls.clamp(min=1)
            values = values * (1 + self.noisy * (random.random() + numpy.random.rand()) / 10)
        values = checkpoint(self.blocks[1], values, use_reentrant=False)
        values = (
            checkpoint(self.blocks[2], values, use_reentrant=True)
            if self.training
            else self.blocks[2](values)
        )
        logits = self.head(values)
        if labels is None:
            return {"logits": logits}
        loss = functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return {"logits": logits, "loss": loss}


class Pictures(torch.utils.data.Dataset):
    def __init__(self, size=22, noise=0.0):
        self.images = torch.rand(size, 3, 6, 6, generator=torch.Generator().manual_seed(size))
        self.noise = noise

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        if index == 17:
            fault("sample")
        noise = torch.randn(3, 6, 6) * random.random() * numpy.random.rand()
        return self.images[index] + self.noise * noise, index % 4


class Convolutions(nn.Module):
    """Its view() does not work on channels_last."""

    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), norm(4), nn.ReLU(inplace=True))
        self.head = nn.Linear(64, 4)

    def forward(self, images):
        return self.head(self.features(images).view(len(images), -1))


def plain_convolutions():
    return Convolutions(nn.Identity)
