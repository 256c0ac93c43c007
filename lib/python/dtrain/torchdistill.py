"""The losses that `dtrain import torchdistill` writes where no built-in one computes the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch


class HookedLoss(torch.nn.Module):
    """Calls one of torchdistill's losses, which takes both models' hooks.

    `student` and `teacher` name those as `path:input` or `path:output`, in the order of the job's `input` and
    `target`. The last target is the labels.
    """

    def __init__(self, loss: Callable[..., torch.Tensor], student: list[str], teacher: list[str]) -> None:
        super().__init__()
        self._loss, self._student, self._teacher = loss, student, teacher

    def forward(self, inputs: Sequence[Any], targets: Sequence[Any]) -> torch.Tensor:
        return self._loss(_by_hook(self._student, inputs), _by_hook(self._teacher, targets), targets[-1])


class PerSample(torch.nn.Module):
    """Makes a mean of a loss that sums over its batch, so that workers can share that."""

    def __init__(self, loss: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self._loss = loss

    def forward(self, output: Any, target: Any) -> torch.Tensor:
        return self._loss(output, target) / len(output if isinstance(output, torch.Tensor) else output[0])


def _by_hook(hooks: list[str], values: Sequence[Any]) -> dict[str, dict[str, Any]]:
    by_path: dict[str, dict[str, Any]] = {}
    for hook, value in zip(hooks, values):
        path, _, side = hook.rpartition(":")
        by_path.setdefault(path, {})[side] = value
    return by_path
