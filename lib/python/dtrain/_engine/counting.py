"""Finds what a loss is a mean over, so that shares of a batch can be weighted by their real tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from . import trees

PADDING = -100
_COMPARISONS = ("ne", "eq", "__ne__", "__eq__")


class Labels(NamedTuple):
    """Those of one tensor of the batch."""

    path: tuple[Any, ...]
    shift: int = 0
    ignored: int = PADDING
    mask: tuple[Any, ...] | None = (
        None  # The path of a tensor of their shape, which is 0 where they do not count.
    )
    weights: torch.Tensor | None = None

    def total(self, data: Any) -> torch.Tensor:
        labels = trees.leaf_at(data, self.path)
        counts = (
            (labels != self.ignored).float() if self.mask is None else trees.leaf_at(data, self.mask).float()
        )
        if self.weights is not None:
            counts = counts * self.weights.to(labels.device)[labels * (labels != self.ignored)]
        return (counts[..., self.shift :] if self.shift else counts).sum()

    def describe(self) -> str:
        return (
            (
                f"the labels that are not {self.ignored}"
                if self.mask is None
                else f"what {self.mask[-1]} marks"
            )
            + (", after each sample's first" if self.shift else "")
            + (", by their classes' weights" if self.weights is not None else "")
        )


class _CrossEntropy(NamedTuple):
    labels: torch.Tensor
    options: dict[str, Any]
    result: torch.Tensor


class Observer(TorchFunctionMode):
    """Notes each cross-entropy that is computed under it, and the masks that are made and summed."""

    def __init__(self) -> None:
        super().__init__()
        self._losses: list[_CrossEntropy] = []
        self._compared: list[tuple[torch.Tensor, int]] = []
        self._summed: list[torch.Tensor] = []
        self._selected_from: list[torch.Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if func in (torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss):
            if not args[1].is_floating_point():
                self._losses.append(_CrossEntropy(args[1], kwargs or {}, result))
        elif name in _COMPARISONS and len(args) == 2 and type(args[1]) is int:
            self._compared.append((args[0], args[1]))
        elif name in ("__getitem__", "masked_select") and getattr(args[-1], "dtype", None) == torch.bool:
            self._selected_from.append(args[0])
        elif name == "sum" and len(args) == 1 and not kwargs:
            self._summed.append(args[0])
        return result

    def is_sum(self, loss: object) -> bool:
        return any(each.result is loss and each.options.get("reduction") == "sum" for each in self._losses)

    def find_labels(self, data: Any, target: tuple[Any, ...]) -> Labels | None:
        """Where in `data` the labels of all the cross-entropies came from. None if the loss counts samples.

        Failing that, a sequence of labels at the path `target` is taken to be padded as is usual.
        """
        leaves = dict(trees.leaves(data))
        found = [self._match(each, leaves) for each in self._losses]
        if found and all(each and found[0] and each[:4] == found[0][:4] for each in found):
            return found[0] and self._with_mask(found[0], leaves)
        labels = leaves.get(target)
        if labels is None or labels.dtype != torch.int64 or labels.ndim != 2:
            return None
        return Labels(target, ignored=next(self._masked_values(labels), PADDING))

    def _match(self, loss: _CrossEntropy, leaves: dict[Any, torch.Tensor]) -> Labels | None:
        is_mean = loss.options.get("reduction") == "mean"
        told = loss.options.get("ignore_index", PADDING)
        for path, labels in reversed(leaves.items()):  # The target comes after the input.
            if labels.dtype != loss.labels.dtype or not labels.ndim:
                continue
            selects = any(_same(form, each) for _, form in _forms(labels) for each in self._selected_from)
            masked = next(self._masked_values(labels), told) if told == PADDING else told
            for shift, form in _forms(labels):
                found = Labels(path, shift, told, weights=loss.options.get("weight") if is_mean else None)
                padded = torch.nn.functional.pad(form, (0, shift), value=told)
                if selects and _same(form[form != masked], loss.labels):
                    return found._replace(ignored=masked)
                if _same(form, loss.labels) or _same(padded, loss.labels):
                    return found if is_mean else found._replace(ignored=masked)
        return None

    def _with_mask(self, labels: Labels, leaves: dict[Any, torch.Tensor]) -> Labels:
        """A loss that takes no mean of its cross-entropy may divide by the sum of a mask in the batch."""
        if all(each.options.get("reduction") == "mean" for each in self._losses):
            return labels
        shape = leaves[labels.path].shape
        for path, leaf in leaves.items():
            is_mask = path != labels.path and leaf.shape == shape and bool(((leaf == 0) | (leaf == 1)).all())
            if is_mask and any(_same(leaf[..., labels.shift :], each) for each in self._summed):
                return labels._replace(mask=path)
        return labels

    def _masked_values(self, labels: torch.Tensor) -> Iterator[int]:
        for tensor, value in reversed(self._compared):
            if any(_same(form, tensor) for _, form in _forms(labels)):
                yield value


def _forms(labels: torch.Tensor) -> list[tuple[int, torch.Tensor]]:
    """With each shift that they could have."""
    return [(0, labels), (1, labels[..., 1:])] if labels.ndim > 1 else [(0, labels)]


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.numel() == second.numel() and torch.equal(
        first.flatten().double(), second.detach().flatten().double()
    )
