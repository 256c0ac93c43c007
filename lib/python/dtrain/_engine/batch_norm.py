"""Stands in for torch.nn.functional.batch_norm while the engine runs, to reach every kind of BatchNorm."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import bridge

_original = torch.nn.functional.batch_norm
_pooled: Callable[..., Any] | None = None


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    torch.nn.functional.batch_norm = _batch_norm
    try:
        yield
    finally:
        torch.nn.functional.batch_norm = _original


def share_statistics(callback: int) -> None:
    """With 0, each rank has its own again."""

    def pooled(*tensors: torch.Tensor | None, eps: float) -> Any:
        return bridge.call_engine(callback, *tensors, eps=eps)

    global _pooled
    _pooled = bridge.outside_graphs(pooled) if callback else None


def _batch_norm(
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    if not training or _pooled is None or not torch.is_grad_enabled() and running_mean is None:
        # An uneven last batch can leave a rank one value for each channel, which has no variance.
        measures = training and (running_mean is None or input.numel() > input.shape[1])
        return _original(input, running_mean, running_var, weight, bias, measures, momentum, eps)
    output, mean, variance = _pooled(input, weight, bias, eps=eps)
    if running_mean is not None and running_var is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance, momentum)
    return output  # type: ignore[no-any-return]
