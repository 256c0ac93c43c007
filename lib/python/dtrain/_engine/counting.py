"""Finds what a loss is a mean over, so that shares of a batch can be weighted by their real tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from . import trees

PADDING = -100


class Labels(NamedTuple):
    """Those of one tensor of the batch."""

    path: tuple[Any, ...]
    shift: int = 0
    ignored: int = PADDING
    weights: torch.Tensor | None = None

    def total(self, data: Any) -> torch.Tensor:
        labels = trees.leaf_at(data, self.path)
        labels = labels[..., self.shift :] if self.shift else labels
        counted = labels != self.ignored
        if self.weights is None:
            return counted.sum(dtype=torch.float32)
        return (self.weights.to(labels.device)[labels * counted] * counted).sum(dtype=torch.float32)

    def describe(self) -> str:
        return (
            f"the labels that are not {self.ignored}"
            + (", after each sample's first" if self.shift else "")
            + (", by their classes' weights" if self.weights is not None else "")
        )


class CrossEntropies(TorchFunctionMode):
    """Notes the labels of each cross-entropy that is computed under it."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[torch.Tensor, dict[str, Any]]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_loss = func in (torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss)
        if is_loss and not args[1].is_floating_point():
            self._calls.append((args[1], kwargs or {}))
        return func(*args, **(kwargs or {}))

    def find_labels(self, data: Any, target: tuple[Any, ...]) -> Labels | None:
        """Where in `data` they all came from. None if the loss counts samples.

        Failing that, a sequence of labels at the path `target` is taken to be padded as is usual.
        """
        found = [next(_matches(labels, options, data), None) for labels, options in self._calls]
        if found and all(each and found[0] and each[:3] == found[0][:3] for each in found):
            return found[0]
        labels = dict(trees.leaves(data)).get(target)
        is_sequence = labels is not None and labels.dtype == torch.int64 and labels.ndim == 2
        return Labels(target) if is_sequence else None


def _matches(used: torch.Tensor, options: dict[str, Any], data: Any) -> Iterator[Labels]:
    ignored = options.get("ignore_index", PADDING)
    weights = options.get("weight") if options.get("reduction") == "mean" else None
    for path, labels in reversed(list(trees.leaves(data))):  # The target comes after the input.
        if labels.dtype != used.dtype or not labels.ndim:
            continue
        later = labels[..., 1:]
        forms = [(0, labels), (0, labels[labels != ignored])]
        if labels.ndim > 1:
            forms[1:1] = [(1, later), (1, torch.nn.functional.pad(later, (0, 1), value=ignored))]
        for shift, form in forms:
            if torch.equal(form.flatten(), used.flatten()):
                yield Labels(path, shift, ignored, weights)
