"""Turns a state_dict into JSON and named tensors, and back. Nothing is pickled.

In the JSON, an object has one key that says what it stands for, as in {"tuple": [1, 2]}.
"""

from __future__ import annotations

import collections
import enum
import pathlib
import sys
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch

from . import _sharded
from ._errors import StateError
from ._parts import DTYPE_NAMES

_PLAIN = frozenset((type(None), bool, int, float, str))
_CODE = {"code": None}  # A function or a class, of which the new process has its own.
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_FROM_TEXT: dict[str, Callable[[str], object]] = {
    "bytes": bytes.fromhex,
    "path": pathlib.Path,
    "device": torch.device,
    "dtype": lambda name: getattr(torch, name.rpartition(".")[2]),
}


class Packer:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.offsets: dict[str, list[int] | None] = {}  # Of each DTensor's shard.
        self.names: dict[tuple[object, ...], str] = {}  # By memory and layout, so tied weights are kept once.

    def pack(self, value: Any, path: str) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, torch.Tensor):
            return self._pack_tensor(value, path)
        if isinstance(value, (dict, Mapping)):
            items = [[self.pack(key, path), self.pack(each, f"{path}.{key}")] for key, each in value.items()]
            return {"counter" if isinstance(value, collections.Counter) else "dict": items}
        if isinstance(value, (list, tuple, Sequence, Set)) and not isinstance(value, (str, bytes, bytearray)):
            return self._pack_collection(value, path)
        for tag, kind in (("path", pathlib.PurePath), ("device", torch.device), ("dtype", torch.dtype)):
            if isinstance(value, kind):
                return {tag: str(value)}
        if isinstance(value, enum.Enum):
            return {"enum": value.name}
        if isinstance(value, (bytes, bytearray)):
            return {"bytes": value.hex()}
        if isinstance(value, str):
            return str(value)
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and value.dtype.kind in "biufc":
            data, is_scalar = value.tobytes().hex(), isinstance(value, numpy.generic)
            return {"numpy": [value.dtype.str, list(value.shape), data, is_scalar]}
        if callable(value) and not isinstance(value, torch.nn.Module):
            return _CODE
        raise StateError(
            f"cannot keep {path}, of type {type(value).__name__}. Have state_dict() give tensors, "
            "numbers and strings, in lists and dicts"
        )

    def _pack_collection(self, value: Any, path: str) -> Any:
        items = list(value)
        if not _PLAIN.issuperset(map(type, items)):
            items = [self.pack(each, f"{path}.{index}") for index, each in enumerate(items)]
        if isinstance(value, collections.deque):
            return {"deque": [items, value.maxlen]}
        if isinstance(value, tuple):
            return {"tuple": items}
        return {"set": items} if isinstance(value, Set) else items

    def _pack_tensor(self, tensor: torch.Tensor, path: str) -> Any:
        is_plain = type(tensor) in _PLAIN_TENSORS
        if not is_plain and _sharded.is_dtensor(tensor):
            name = self._add(_sharded.local(tensor), path)
            self.offsets[name] = _sharded.offset(tensor)
            return {"dtensor": {"name": name, **_sharded.describe(tensor)}}
        if not is_plain or tensor.layout is not torch.strided or tensor.is_meta:
            raise StateError(f"cannot keep {path}: only dense tensors with data, and DTensors, are supported")
        stride = None if tensor.is_contiguous() else tensor.stride()
        identity = (tensor.data_ptr() or path, tensor.shape, stride, tensor.dtype)
        if identity not in self.names:
            self.names[identity] = self._add(tensor, path)
        node: dict[str, Any] = {"name": self.names[identity]}
        if stride:
            node["stride"] = torch.empty_like(tensor, device="meta").stride()
        if tensor.is_cuda:
            node["device"] = "cuda"
        return {"tensor": node}

    def _add(self, tensor: torch.Tensor, name: str) -> str:
        if tensor.dtype not in DTYPE_NAMES:
            raise StateError(f"cannot keep {name}: safetensors has no type for {tensor.dtype}")
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor
        return name


def unpack(node: Any, current: Any, load: Callable[[str, Any, Any], torch.Tensor]) -> Any:
    """`current` is what the new process has there, or None. `load` takes a tag, its value and that."""
    if isinstance(node, list):
        return _unpack_items(node, current, load)
    if not isinstance(node, dict):
        return node
    ((tag, value),) = node.items()
    if tag in ("tensor", "dtensor"):
        return load(tag, value, current)
    if tag in ("dict", "counter"):
        known = current if isinstance(current, Mapping) else {}
        keyed = ((unpack(key, None, load), each) for key, each in value)
        items = {
            key: unpack(each, known.get(key), load) for key, each in keyed if each != _CODE or key in known
        }
        return items if tag == "dict" else collections.Counter(items)
    if tag == "tuple":
        items_in_order = _unpack_items(value, current, load)
        return getattr(current, "_make", tuple)(items_in_order)
    if tag == "set":
        return set(_unpack_items(value, None, load))
    if tag == "deque":
        return collections.deque(_unpack_items(value[0], None, load), value[1])
    if tag == "numpy":
        import numpy

        dtype, shape, data, is_scalar = value
        array = numpy.frombuffer(bytearray.fromhex(data), dtype).reshape(shape)
        return array[()] if is_scalar else array
    if tag == "enum":
        return type(current)[value] if isinstance(current, enum.Enum) else value
    return current if tag == "code" else _FROM_TEXT[tag](value)


def _unpack_items(nodes: list[Any], current: Any, load: Callable[[str, Any, Any], torch.Tensor]) -> list[Any]:
    if _PLAIN.issuperset(map(type, nodes)):
        return nodes
    known = (
        current if isinstance(current, (list, tuple)) and len(current) == len(nodes) else [None] * len(nodes)
    )
    return [unpack(node, each, load) for node, each in zip(nodes, known)]
