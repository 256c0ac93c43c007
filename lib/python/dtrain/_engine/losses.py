"""A loss that is the user's, or that their model computes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .._errors import JobError
from . import trees
from .counting import Labels, Observer


class ModelLoss:
    """Passes on what the model has computed. Its target is the input and the labels."""

    def __init__(self) -> None:
        self._labels: Labels | None = None
        self._is_studied = False

    @contextlib.contextmanager
    def studying(self, data: Any, target: tuple[Any, ...]) -> Iterator[Observer | None]:
        """Goes around each computation of the loss, and learns from the first what it counts."""
        if self._is_studied:
            yield None
            return
        with Observer() as seen:
            yield seen
        self._labels, self._is_studied = seen.find_labels(data, target), True

    def facts(self) -> dict[str, Any]:
        return {
            "takes_whole_output": True,
            "has_parameters": False,
            "mean": self._labels.describe() if self._labels else "samples",
            "shift": self._labels.shift if self._labels else 0,
            "ignored_label": self._labels.ignored if self._labels else None,
        }

    def forward(self, loss: Any, _target: Any) -> tuple[Any]:
        return (loss,)

    def count(self, target: Any) -> tuple[torch.Tensor, ...]:
        return (self._labels.total(target),) if self._labels else ()


class Loss(ModelLoss):
    def __init__(self, function: Any, is_from_torch: bool) -> None:
        super().__init__()
        if not callable(function):
            raise JobError(f"it gives a {type(function).__name__}, which cannot be called as a loss")
        reduction = getattr(function, "keywords", {}).get("reduction", getattr(function, "reduction", "mean"))
        if reduction in ("sum", "none"):
            raise JobError(f"its reduction is {reduction}; use mean, so that ranks can share a batch")
        self._function, self._is_from_torch = function, is_from_torch
        self._count = getattr(function, "count", None)
        self._device: torch.device | None = None
        self._has_parameters = False
        if isinstance(function, torch.nn.Module):
            self._has_parameters = any(each.requires_grad for each in function.parameters())
            function.eval().requires_grad_(False)

    def facts(self) -> dict[str, Any]:
        own = {"takes_whole_output": not self._is_from_torch, "has_parameters": self._has_parameters}
        return {
            **super().facts(),
            **own,
            **({"mean": "what its count() gives"} if callable(self._count) else {}),
        }

    def forward(self, output: Any, target: Any) -> tuple[Any]:
        device = _device_of((output, target))
        if device != self._device and isinstance(self._function, torch.nn.Module):
            self._function.to(device)
            self._device = device
        output, target = trees.map_images((output, target), torch.Tensor.contiguous)  # For view().
        with self.studying(target, ()) as seen:
            result = self._function(output, target)
        if seen and seen.is_sum(result):
            raise JobError("the loss is a sum; return the mean, so that ranks can share a batch")
        loss = loss_in(result)
        if loss is None:
            raise JobError(f"the loss gives {describe(result)}; return the mean, as a tensor of one number")
        return (loss,)

    def count(self, target: Any) -> tuple[torch.Tensor, ...]:
        if not callable(self._count):
            return super().count(target)
        return (torch.as_tensor(self._count(target), dtype=torch.float32, device=_device_of(target)),)


def loss_in(result: Any) -> torch.Tensor | None:
    """A number, the one that is named loss, the sum of a dict of numbers, or a tuple's first number."""
    if isinstance(result, torch.Tensor):
        return result.reshape(()) if result.numel() == 1 and result.ndim <= 1 else None
    parts = trees.parts_of(result) or []
    if isinstance(parts, Mapping) and "loss" in parts:
        return loss_in(parts["loss"])
    values = list(parts.values() if isinstance(parts, Mapping) else parts)
    numbers = [each for each in values if isinstance(each, torch.Tensor) and not each.ndim]
    if not isinstance(parts, Mapping):
        return numbers[0] if numbers else None
    return torch.stack(numbers).sum() if numbers and len(numbers) == len(values) else None


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of the shape {list(value.shape)}"
    return f"a {type(value).__name__}" + (
        f" of {', '.join(map(str, value))}" if isinstance(value, Mapping) else ""
    )


def _device_of(value: Any) -> torch.device:
    return next((each.device for _, each in trees.leaves(value)), torch.device("cpu"))
