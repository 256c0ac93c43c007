"""A job with dropout, which draws from all three generators. usage: noisy.py OUTPUT SHARD [STEPS]"""

import sys

import dtrain
import parts
import torch
from reference import GROUP

steps = int(sys.argv[3]) if sys.argv[3:] else 20
torch.manual_seed(0)
result = dtrain.fit(
    model=parts.Language(dropout=0.2),
    data={"train": {"type": parts.Sentences(), "collate": parts.pad}, "eval": parts.Sentences(9)},
    optimizer={"type": "AdamW"},
    train={"steps": steps, "global_batch_size": 7, "micro_batch_size": 2, "log_every": 1},
    parallel={"shard": sys.argv[2], "process_group": GROUP},
    output=sys.argv[1],
)
print(f"sum {sum(each.sum().item() for each in result.model.parameters())!r}\n", end="")
