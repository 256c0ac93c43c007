"""A loop whose step is a sleep, standing for a GPU, with its state kept in one of several ways.

usage: keeping.py nothing|dtrain|torch.save|dlrover|torchft MEBIBYTES SECONDS_BETWEEN_KILLS
"""

import math
import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

STEP_SECONDS = 0.1
way, mebibytes, between_kills = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])


class Model(torch.nn.Module):
    """Only its head is trained, so that a step costs the processor nothing."""

    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(16, 16)
        self.bulk = torch.nn.ParameterList(
            torch.nn.Parameter(torch.ones(mebibytes << 12), requires_grad=False) for _ in range(64)
        )

    def forward(self):
        return self.head(torch.ones(16)).square().sum()


def train_step(model, optimizer):
    optimizer.zero_grad()
    time.sleep(STEP_SECONDS)
    model().backward()
    optimizer.step()


def report(step):
    print(f"step {step} pid {os.getpid()} at {time.monotonic()}\n", end="", flush=True)


def with_torchft(model, optimizer):
    import torchft

    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=5)),
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=1,
        replica_id=os.environ["REPLICA"],
        hostname="127.0.0.1",
    )

    # Its DistributedDataParallel fails an assertion when a peer dies, so gradients are summed by hand.
    def average(parameter):
        manager.allreduce(parameter.grad).wait()

    for parameter in model.head.parameters():
        parameter.register_post_accumulate_grad_hook(average)
    optimizer = torchft.Optimizer(manager, optimizer)
    while True:
        train_step(model, optimizer)
        report(manager.batches_committed() / 2)  # A survivor that goes on alone does half a step.


def with_checkpoints(ddp, optimizer, load, save):
    """Saves at Young's interval, from the mean of what a save has cost after the first."""
    saved = load()
    step, cost, saves = (saved["step"], saved["cost"], saved["saves"]) if saved else (0, 0.0, 0)
    if saved:
        ddp.load_state_dict(saved["model"])
    del saved
    while True:
        for _ in range(max(1, round(math.sqrt(2 * cost * between_kills) / STEP_SECONDS))):
            train_step(ddp, optimizer)
            report(step := step + 1)
        start = time.monotonic()
        save({"model": ddp.state_dict(), "step": step, "cost": cost, "saves": saves})
        dist.all_reduce(seconds := torch.tensor(time.monotonic() - start), dist.ReduceOp.MAX)
        cost += (seconds.item() - cost) / saves if saves else 0
        saves += 1


def save_file(state):
    if dist.get_rank() == 0:
        torch.save(state, "draft.pt")
        os.replace("draft.pt", "last.pt")


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.SGD(model.head.parameters(), lr=0.001)
if way == "torchft":
    with_torchft(model, optimizer)
dist.init_process_group("gloo")
ddp = torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
if way == "torch.save":
    with_checkpoints(
        ddp, optimizer, lambda: os.path.exists("last.pt") and torch.load("last.pt", mmap=True), save_file
    )
if way == "dlrover":
    from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer, StorageType

    flash = DdpCheckpointer(os.path.abspath("flash"))
    with_checkpoints(
        ddp,
        optimizer,
        flash.load_checkpoint,
        lambda state: flash.save_checkpoint(state["step"], state, storage_type=StorageType.MEMORY),
    )
if way == "dtrain":
    import dtrain

    state = dtrain.State(model=ddp, optimizer=optimizer)
    while True:
        train_step(ddp, optimizer)
        state.commit()
        report(state.step)
for step in range(1, sys.maxsize):
    train_step(ddp, optimizer)
    report(step)
