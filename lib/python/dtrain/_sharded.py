"""DTensors: a rank keeps its shard and where that lies, so that any other layout can be cut from them all."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any

import torch

from ._errors import StateError


def _module() -> Any:
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(_module(), "DTensor", ()))


def local(tensor: Any) -> torch.Tensor:
    shard: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return shard


def offset(tensor: Any) -> list[int] | None:
    """None if the shard is not a block of the whole."""
    box = _box(tensor.shape, tensor.device_mesh, tuple(tensor.placements))
    return box and box[1]


def describe(tensor: Any) -> dict[str, Any]:
    return {"shape": list(tensor.shape), "placements": [_name(each) for each in tensor.placements]}


def _name(placement: Any) -> int | str:
    """A Shard's dimension, or else the kind."""
    kind = type(placement).__name__
    return int(placement.dim) if kind == "Shard" else kind


@functools.lru_cache(maxsize=4096)
def _box(shape: torch.Size, mesh: Any, placements: tuple[Any, ...]) -> tuple[list[int], list[int]] | None:
    """The shard's sizes and offsets."""
    sizes, offsets = list(shape), [0] * len(shape)
    for placement, index, count in zip(map(_name, placements), mesh.get_coordinate(), mesh.shape):
        if isinstance(placement, int):
            chunk = -(-sizes[placement] // count)
            begin = min(index * chunk, sizes[placement])
            offsets[placement] += begin
            sizes[placement] = min(chunk, sizes[placement] - begin)
        elif placement != "Replicate":
            return None
    return sizes, offsets


def placements_for(saved: dict[str, Any], template: Any) -> tuple[Any, ...]:
    """`template` is a DTensor on the mesh to use."""
    if list(template.shape) == saved["shape"]:
        return tuple(template.placements)
    module, names = _module(), saved["placements"]
    if len(names) != template.device_mesh.ndim or any(isinstance(n, str) and n != "Replicate" for n in names):
        raise StateError(f"cannot restore {saved['name']}: nothing in this job is laid out as it was")
    return tuple(module.Shard(name) if isinstance(name, int) else module.Replicate() for name in names)


def is_in_place(
    saved: dict[str, Any], shard: torch.Tensor, at: list[int] | None, mesh: Any, placements: tuple[Any, ...]
) -> bool:
    """Whether the shard that this rank kept is the one that it now needs."""
    box = _box(torch.Size(saved["shape"]), mesh, placements)
    if box is None:
        return at is None and saved["placements"] == list(map(_name, placements))
    return box == (list(shard.shape), at)


def cut(
    saved: dict[str, Any],
    shards: Iterable[tuple[torch.Tensor, list[int] | None]],
    layout: tuple[Any, tuple[Any, ...]] | None,
) -> torch.Tensor:
    """This rank's block under a mesh and placements, or else the whole, from shards and their offsets."""
    shape = saved["shape"]
    box = _box(torch.Size(shape), *layout) if layout else (shape, [0] * len(shape))
    block, filled = None, {}
    for shard, at in shards:
        if box is None or at is None:
            raise StateError(
                f"cannot lay {saved['name']} out anew, as its shards are not blocks. "
                "Go on with as many ranks as before"
            )
        block = torch.empty(box[0], dtype=shard.dtype) if block is None else block
        begins = list(map(max, at, box[1]))
        ends = [min(a + n, b + m) for a, n, b, m in zip(at, shard.shape, box[1], box[0])]
        if all(begin < end for begin, end in zip(begins, ends)):
            part = shard[tuple(slice(begin - a, end - a) for begin, end, a in zip(begins, ends, at))]
            block[tuple(slice(begin - b, end - b) for begin, end, b in zip(begins, ends, box[1]))] = part
            filled[tuple(begins)] = part.numel()
    if block is None or sum(filled.values()) != block.numel():
        raise StateError(
            f"cannot restore {saved['name']}: it was sharded in another way. Go on with the mesh that it had"
        )
    return block


def wrap(shard: torch.Tensor, shape: list[int], mesh: Any, placements: tuple[Any, ...]) -> torch.Tensor:
    stride = torch.empty(shape, device="meta").stride()
    whole: torch.Tensor = _module().DTensor.from_local(
        shard.to(mesh.device_type), mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride
    )
    return whole
