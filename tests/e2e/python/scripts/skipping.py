"""As with LayerDrop, the ranks call different blocks of one size."""

import os

import dtrain
import parts
from reference import GROUP
from torch import nn


class Skipping(nn.Sequential):
    def forward(self, images):
        chosen = 1 + (self.training and os.environ["RANK"] == "1")
        return self[chosen](self[0](images))


dtrain.fit(
    model=Skipping(parts.plain_convolutions(), nn.Linear(4, 4), nn.Linear(4, 4)),
    data={"train": parts.Pictures()},
    loss={"type": "CrossEntropyLoss"},
    optimizer={"type": "SGD"},
    train={"steps": 1, "global_batch_size": 6},
    parallel={"shard": "parameters", "process_group": GROUP},
    output="out",
)
