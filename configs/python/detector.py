"""Finds bright squares. It is called as torchvision's detectors are, with lists of images and of targets."""

import torch
from torch import nn

SIDE = 32
CELL = 4
Target = dict[str, torch.Tensor]


class Squares(torch.utils.data.Dataset[tuple[torch.Tensor, Target]]):
    def __init__(self, count: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.corners = [
            torch.randint(SIDE - 8, (index % 4, 2), generator=generator) for index in range(count)
        ]

    def __len__(self) -> int:
        return len(self.corners)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Target]:
        boxes = torch.cat([self.corners[index], self.corners[index] + 4 + index % 5], 1)
        image = torch.zeros(1, SIDE, SIDE)
        for left, top, right, bottom in boxes:
            image[0, top:bottom, left:right] = 1
        return image, {"boxes": boxes.float()}


def collate(samples: list[tuple[torch.Tensor, Target]]) -> tuple[list[torch.Tensor], list[Target]]:
    return [image for image, _ in samples], [target for _, target in samples]


class Detector(nn.Module):
    """Each cell of a grid says whether a box has its centre there, and where the box's sides are."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 4, stride=2, padding=1), nn.ReLU()),
            *(nn.Conv2d(16, 32, 4, stride=2, padding=1), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 5, 1)),
        )
        steps = (torch.arange(SIDE // CELL) + 0.5) * CELL
        self.centres = nn.Buffer(torch.cartesian_prod(steps, steps).flip(1).repeat(1, 2), persistent=False)

    def forward(
        self, images: list[torch.Tensor], targets: list[Target] | None = None
    ) -> Target | list[Target]:
        cells = self.layers(torch.stack(images)).flatten(2).mT
        scores, boxes = cells[..., 0], self.centres + CELL * cells[..., 1:]
        if not self.training or targets is None:
            return [
                {"boxes": box[each > 0], "scores": each[each > 0].sigmoid()}
                for each, box in zip(scores, boxes, strict=True)
            ]
        present, misses = torch.zeros_like(scores), []
        for index, target in enumerate(targets):
            column, row = ((target["boxes"][:, :2] + target["boxes"][:, 2:]) / (2 * CELL)).long().T
            places = row * (SIDE // CELL) + column
            present[index, places] = 1
            misses.append((boxes[index, places] - target["boxes"]).abs().sum() / SIDE)
        return {
            "presence": 10 * nn.functional.binary_cross_entropy_with_logits(scores, present),
            "boxes": torch.stack(misses).mean(),
        }
