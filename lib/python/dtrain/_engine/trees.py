"""Nested values as the engine's Trees: tensors, and lists and maps of them.

Each list or map has a form, which puts its parts together as they were. A value without tensors is a list of
no parts. The form travels as the attribute of an empty tensor, and so lives as long as the engine needs it.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

PLAIN = (str, bytes, int, float, bool, type(None))


def pack(value: Any, tensors: list[torch.Tensor]) -> Any:
    """As JSON, in which each tensor is its place in `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return len(tensors) - 1
    parts = parts_of(value)
    form = torch.empty(0)
    packed: Any
    if parts is None:
        packed, vars(form)["build"] = [], lambda _: value
    elif isinstance(parts, Mapping):
        packed = {str(key): pack(each, tensors) for key, each in parts.items()}
        vars(form)["build"] = functools.partial(_build_map, type(value), list(parts))
    else:
        packed = [pack(each, tensors) for each in parts]
        vars(form)["build"] = getattr(type(value), "_make", tuple if isinstance(value, tuple) else list)
    return [packed, pack(form, tensors)]


def unpack(node: Any, tensors: list[torch.Tensor]) -> Any:
    if not isinstance(node, list):
        return None if node is None else tensors[node]
    packed, form = node
    parts: Any
    if isinstance(packed, dict):
        parts = {key: unpack(each, tensors) for key, each in packed.items()}
    else:
        parts = [unpack(each, tensors) for each in packed]
    return parts if form is None else vars(tensors[form])["build"](parts)


def parts_of(value: Any) -> Mapping[Any, Any] | list[Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, (list, tuple)):
        return None if all(isinstance(each, PLAIN) for each in value) else list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
    return None


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], torch.Tensor]]:
    """Each tensor, with the keys that lead to it."""
    if isinstance(value, torch.Tensor):
        yield path, value
    parts = parts_of(value) or []
    for key, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
        yield from leaves(part, (*path, key))


def leaf_at(value: Any, path: tuple[Any, ...]) -> torch.Tensor:
    for key in path:
        value = (parts_of(value) or {})[key]
    return value  # type: ignore[no-any-return]


def map_images(value: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """With each tensor of four dimensions replaced."""
    if isinstance(value, torch.Tensor):
        return function(value) if value.ndim == 4 else value
    if not any(each.ndim == 4 for _, each in leaves(value)):
        return value
    tensors: list[torch.Tensor] = []
    node = pack(value, tensors)
    return unpack(node, [map_images(each, function) for each in tensors])


def memory_of(tensor: torch.Tensor) -> memoryview:
    """Of a contiguous one on the CPU, which the view keeps alive."""
    data = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    vars(data)["tensor"] = tensor
    return memoryview(data)


def _build_map(kind: type, keys: list[Any], parts: dict[str, Any]) -> Any:
    items = {key: parts[str(key)] for key in keys}
    if dataclasses.is_dataclass(kind):
        return kind(**items)
    return kind(items) if issubclass(kind, (OrderedDict, UserDict)) else items
