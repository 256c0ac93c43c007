"""Loads JPEGs through torchvision's usual transforms, for a model that costs nothing.

usage: python_loading.py engine|pytorch PROCESSES
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy
import torch
from PIL import Image
from torchvision import datasets, transforms

BATCH, WARM_UP, STEPS = 32, 8, 48
way, processes = sys.argv[1], int(sys.argv[2])


class Corner(torch.nn.Linear):
    def forward(self, images):
        return super().forward(images[:, :, 0, 0])


if not Path("images").exists():
    Path("images/only").mkdir(parents=True)
    for index in range(64):
        coarse = numpy.random.default_rng(index).integers(256, size=(47, 62, 3), dtype=numpy.uint8)
        Image.fromarray(coarse).resize((500, 375)).save(f"images/only/{index}.jpg")
steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
folder = datasets.ImageFolder("images", transforms.Compose([*steps, transforms.Normalize(0.5, 0.25)]))
data, model = torch.utils.data.ConcatDataset([folder] * (STEPS * BATCH // len(folder))), Corner(3, 2)
if way == "engine":
    import dtrain

    with tempfile.TemporaryDirectory() as output:
        dtrain.fit(
            model=model,
            data={"train": data, "threads": processes},
            loss={"type": "CrossEntropyLoss"},
            optimizer={"type": "SGD"},
            train={"epochs": 1, "global_batch_size": BATCH, "log_every": 1},
            output=output,
        )
        times = [json.loads(row)["time"] for row in Path(output, "metrics.jsonl").read_text().splitlines()]
else:
    times = []
    for images, labels in torch.utils.data.DataLoader(data, BATCH, shuffle=True, num_workers=processes):
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        times.append(time.perf_counter())
print("loaded", BATCH * (STEPS - WARM_UP) / (times[-1] - times[WARM_UP - 1]))
