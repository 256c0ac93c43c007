"""A job with dropout and with random numbers from all three generators. usage: noisy.py OUTPUT SHARD"""

import sys

import dtrain
import parts
import torch

torch.manual_seed(0)
result = dtrain.fit(
    model=parts.Language(dropout=0.2),
    data={"train": {"type": parts.Sentences(), "collate": parts.pad}, "eval": parts.Sentences(9)},
    optimizer={"type": "AdamW"},
    train={"epochs": 5, "global_batch_size": 7, "micro_batch_size": 2, "log_every": 1},
    parallel={
        "shard": sys.argv[2],
        "process_group": {"backend": "gloo" if torch.cuda.is_available() else "auto"},
    },
    output=sys.argv[1],
)
print(f"sum {sum(each.sum().item() for each in result.model.parameters())!r}\n", end="")
