"""How a batch becomes the arguments of a model's forward()."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, Tuple

import torch

LABEL_KEYS = ("labels", "label", "targets", "target")
Arguments = Tuple[Tuple[Any, ...], Mapping[str, Any]]


class Signature:
    def __init__(self, module: torch.nn.Module) -> None:
        parameters = inspect.signature(module.forward).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self._names = [each.name for each in named]
        self._required = [each.name for each in named if each.default is each.empty]
        self._takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)

    def arguments(self, inputs: Any) -> Arguments:
        """Without the labels, or the model would compute a loss that nothing uses."""
        if self._takes_keys(inputs):
            return (), {key: each for key, each in inputs.items() if self._wants(key, each)}
        # A list is as a rule one argument, of samples that differ in size.
        is_several = isinstance(inputs, tuple) and not hasattr(inputs, "_fields") or len(self._required) > 1
        if is_several and isinstance(inputs, (list, tuple)) and 1 < len(inputs) <= len(self._names):
            return tuple(inputs), {}
        return (inputs,), {}

    def with_labels(self, inputs: Any, labels: Any) -> Arguments:
        name = next((each for each in (*LABEL_KEYS, "y") if each in self._names[1:]), None)
        if isinstance(inputs, Mapping):
            arguments, keywords = self.arguments(inputs)
            if (
                arguments
                or not any(key in inputs for key in LABEL_KEYS)
                and labels.__class__ is inputs.__class__
            ):
                return arguments, keywords  # Any labels are in the dict that it is given.
            return (), {**keywords, name or "labels": labels} if name or self._takes_any else keywords
        # Of two arguments, the first is the whole input.
        arguments = (inputs,) if self._names[1:2] == [name] else self.arguments(inputs)[0]
        if labels is None:
            return arguments, {}
        if name:
            return arguments, {name: labels}
        return (*arguments, labels) if len(self._names) != len(arguments) else arguments, {}

    def _takes_keys(self, inputs: Any) -> bool:
        return isinstance(inputs, Mapping) and (not self._names or any(key in self._names for key in inputs))

    def _wants(self, key: str, value: Any) -> bool:
        if key in LABEL_KEYS:
            return key in self._required
        return key in self._names or (self._takes_any and isinstance(value, torch.Tensor))
