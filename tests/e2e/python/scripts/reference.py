"""Trains a job with dtrain.fit and in one process of plain PyTorch, and fails unless they agree at every step."""

import copy
import itertools
import json

import dtrain
import torch

OPTIMIZER = {"lr": 0.003, "eps": 1e-2}
CLIP = 0.5
GROUP = {"backend": "gloo" if torch.cuda.is_available() else "auto"}  # Ranks may share a GPU.


def train_plainly(model, batches, loss_of):
    optimizer, losses = torch.optim.AdamW(model.parameters(), **OPTIMIZER), []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(loss_of(model.train(), batch))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
    return torch.stack(losses).detach()


def compare(name, shardings, model, job, loss_of, batch=7, steps=8, samples=None, tolerance=2e-5):
    """`samples` are those of a built-in data set. Returns the trained model, and each sharding's result."""
    data = job["data"]["train"]
    data = {**(data if isinstance(data, dict) else {"type": data}), "shuffle": False}
    loader = torch.utils.data.DataLoader(samples or data["type"], batch, collate_fn=data.get("collate"))
    expected, results = copy.deepcopy(model), []
    losses = train_plainly(expected, itertools.islice(itertools.cycle(loader), steps), loss_of)
    train = {"steps": steps, "global_batch_size": batch, "log_every": 1, "clip_grad_norm": CLIP}
    for shard in shardings:
        result = dtrain.fit(
            **job
            | {
                "model": copy.deepcopy(model),
                "data": job["data"] | {"train": data},
                "optimizer": {"type": "AdamW", **OPTIMIZER},
                "train": train | job.get("train", {}),
                "parallel": {"shard": shard, "process_group": GROUP} | job.get("parallel", {}),
                "output": f"{name}-{shard}",
            }
        )
        rows = map(json.loads, (result.output / "metrics.jsonl").read_text().splitlines())
        found = torch.tensor([row["loss"] for row in rows if "loss" in row]), result.model.state_dict()
        torch.testing.assert_close(
            found,
            (losses, expected.state_dict()),
            atol=tolerance,
            rtol=tolerance * 5,
            check_device=False,
            msg=f"{name}, {shard}: {{}}".format,
        )
        print(f"agrees: {name}, {shard}\n", end="")
        results.append(result)
    return expected, results
