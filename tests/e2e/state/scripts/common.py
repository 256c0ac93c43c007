"""What the training scripts share. $KILLS lists, for each attempt, the step at which ranks kill themselves."""

import hashlib
import json
import os
import random
import signal
import time

import numpy
import torch

ATTEMPT = int(os.environ.get("DTRAIN_ATTEMPT", 0))
RANK = int(os.environ.get("RANK", 0))
KILLS = json.loads(os.environ.get("KILLS", "[]"))
STEP_SECONDS = float(os.environ.get("STEP_SECONDS", 0))
# With a backend here, every rank trains on the first GPU.
GPU_BACKEND = os.environ.get("GPU_BACKEND")
DEVICE, BACKEND = ("cuda", GPU_BACKEND) if GPU_BACKEND else ("cpu", "gloo")


def seed():
    torch.manual_seed(RANK)
    random.seed(RANK)
    numpy.random.seed(RANK)


class Data(torch.utils.data.Dataset):
    """With `noise`, loading draws from all three generators."""

    def __init__(self, size=96, noise=True):
        self.inputs = torch.randn(size, 8, generator=torch.Generator().manual_seed(1))
        self.noise, self.loaded = noise, 0

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.loaded += 1
        noise = torch.randn(8) * random.random() * numpy.random.rand() if self.noise else 0
        return {"inputs": self.inputs[index] + noise / 10, "labels": index % 3}


class Net(torch.nn.Module):
    def __init__(self, width=17, norm=True):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.head = torch.nn.Linear(width, 3)  # Out of order, so that DDP's buckets change.
            self.body = torch.nn.Sequential(
                torch.nn.Linear(8, width),
                torch.nn.BatchNorm1d(width) if norm else torch.nn.Identity(),
                torch.nn.Tanh(),
                torch.nn.Dropout(0.2),
            )
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))

    def forward(self, inputs, labels):
        scores = self.head(self.body(inputs.to(DEVICE)))
        return {"loss": torch.nn.functional.cross_entropy(scores, labels.to(DEVICE))}


def at_step(step, seen=set()):  # noqa: B006
    if not seen:
        print(f"attempt {ATTEMPT} rank {RANK} begins at {step} pid {os.getpid()}", flush=True)
    seen.add(step)
    time.sleep(STEP_SECONDS)  # As a GPU would take, so that commits can keep up.
    kill_step, ranks = KILLS[ATTEMPT] if len(KILLS) > ATTEMPT else (None, ())
    if step == kill_step and RANK in ranks:
        os.kill(os.getpid(), signal.SIGKILL)


def print_bits(model, *others):
    # Gathering a DTensor over Gloo crashes on a GPU, so there each rank tells of its own part.
    whole = "to_local" if os.environ.get("GPU_BACKEND") == "gloo" else "full_tensor"
    tensors = [getattr(each, whole, each.detach)() for each in model.state_dict().values()]
    text = repr([each.tolist() for each in tensors]) + repr(others)
    print(f"bits {RANK} {hashlib.sha256(text.encode()).hexdigest()}", flush=True)
