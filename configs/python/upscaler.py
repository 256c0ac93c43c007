"""Doubles the size of grey images."""

import torch
from torch import nn


class Upscaler(nn.Module):
    """It learns what bilinear interpolation gets wrong."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(1, width, 3, padding=1)
        self.layers = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(depth))
        self.last = nn.Conv2d(width, 4, 3, padding=1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.first(images)
        for layer in self.layers:
            features = features + layer(features.relu())
        smooth = nn.functional.interpolate(images, scale_factor=2, mode="bilinear")
        return smooth + nn.functional.pixel_shuffle(self.last(features), 2)
