"""Joins samples into a batch, and tells a model's input from its target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._errors import JobError
from .calling import LABEL_KEYS


def split(batch: Any) -> tuple[Any, Any]:
    """A dict is the input, with its labels or else itself as the target. A tuple ends with the target."""
    if isinstance(batch, Mapping):
        return batch, next((batch[key] for key in LABEL_KEYS if key in batch), batch)
    if not isinstance(batch, (list, tuple)):
        return batch, None
    if len(batch) <= 2:
        return batch[0], batch[1] if len(batch) == 2 else None
    return tuple(batch[:-1]), batch[-1]


def collate(samples: Sequence[Any], path: str = "") -> Any:
    """As a DataLoader does, except that a list of numbers is a tensor, and that reals become fp32."""
    first = samples[0]
    if isinstance(first, Mapping):
        return {key: collate([each[key] for each in samples], f"{path}[{key!r}]") for key in first}
    if isinstance(first, (list, tuple)) and not (path and _holds_numbers(first)):
        parts = [collate(each, f"{path}[{place}]") for place, each in enumerate(zip(*samples, strict=True))]
        return getattr(first, "_make", tuple)(parts)
    if isinstance(first, (int, float)):
        return as_tensor(list(samples))
    if type(first).__module__.startswith("PIL."):
        raise JobError(
            f"cannot batch sample{path}, which is a Pillow image. End the transforms with ToTensor"
        )
    tensors = [as_tensor(each) for each in samples]
    if not isinstance(tensors[0], torch.Tensor):
        return tensors
    for other in tensors:
        if other.shape != tensors[0].shape:
            raise JobError(
                f"cannot batch sample{path}: one has the shape {list(tensors[0].shape)} and another "
                f"{list(other.shape)}. Give the data set a collate function that pads them or lists them"
            )
    return torch.stack(tensors)


def as_tensor(value: Any) -> Any:
    """If it is numbers."""
    is_array = type(value).__module__ == "numpy" and value.dtype.kind in "biuf"
    if (
        is_array
        or isinstance(value, (int, float))
        or (isinstance(value, (list, tuple)) and _holds_numbers(value))
    ):
        tensor = torch.tensor(value.copy() if is_array else value)
        return tensor.float() if tensor.dtype == torch.float64 else tensor
    return value


def _holds_numbers(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, (int, float, list))
