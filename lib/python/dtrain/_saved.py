"""A commit that is being restored, on the ranks that made it or on others."""

from __future__ import annotations

import collections
import functools
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from . import _sharded
from ._errors import StateError
from ._objects import Objects, get_state, is_like, set_state
from ._parts import Part, have_same_bits
from ._ranks import Ranks
from ._tree import unpack


class Saved:
    def __init__(self, paths: list[str], source: str, ranks: Ranks) -> None:
        """`paths` hold all shared parts, and this rank's own or, after a resize, every rank's."""
        parts = [Part(path, source) for path in paths]
        self._source = source
        self._shared = {name: part for part in parts if "rank" not in part.metadata for name in part.entries}
        self._own = {int(part.metadata["rank"]): part for part in parts if "rank" in part.metadata}
        self._states = {rank: json.loads(part.metadata["state"]) for rank, part in self._own.items()}
        self.step = int(next(iter(self._own.values())).metadata["step"])
        self.ranks = int(next(iter(self._own.values())).metadata["ranks"])
        self.resized = self.ranks != ranks.size
        self.is_new_rank = ranks.rank >= self.ranks
        self._rank = ranks.rank % self.ranks
        self._state = self._states[self._rank]

    def notes(self) -> dict[str, Any]:
        def load(_tag: str, saved: dict[str, Any], _current: object) -> torch.Tensor:
            return _copy(self._part_with(saved["name"]).tensor(saved["name"]), saved)

        notes: dict[str, Any] = unpack(self._state["notes"], None, load)
        return notes

    def load_into(self, objects: Objects) -> None:
        """Nothing is changed unless the objects' names and the models' shapes all fit."""
        trees = self._state["objects"]
        if set(trees) != set(objects.by_name):
            self._refuse(f"it has {', '.join(trees)}, and this job has {', '.join(objects.by_name)}")
        states = {name: self._unpack(name, value) for name, value in objects.by_name.items()}
        for name, value in objects.by_name.items():
            try:
                set_state(value, states.pop(name))
            except (ValueError, KeyError) as error:
                self._refuse(f"{name} does not fit: {error}")

    def restore_orders(self, objects: Objects) -> None:
        for name, replica in objects.replicas.items():
            if not self.resized:
                replica.restore_order(self._state["orders"].get(name, []))

    def _refuse(self, why: str) -> NoReturn:
        in_folder = self._source.startswith("/")
        remedy = (
            "Name another folder, or delete that one"
            if in_folder
            else "Make the same objects in each attempt"
        )
        raise StateError(f"the state in {self._source} is of another model: {why}. {remedy}")

    def _unpack(self, name: str, value: Any) -> Any:
        tree, current = self._state["objects"][name], get_state(value)
        if self.resized and any(state["objects"][name] != tree for state in self._states.values()):
            self._refuse_resize(name)
        is_module = isinstance(value, torch.nn.Module)
        if is_module:
            self._check_shapes(name, dict(tree["dict"]), current)
        elif isinstance(value, torch.optim.Optimizer):
            current = {**current, "state": self._parameters_by_index(name, value, dict(tree["dict"]))}
        state = unpack(tree, current, functools.partial(self._load, is_module or type(value) is dict))
        if is_module:
            state = collections.OrderedDict(state)
            vars(state).update(getattr(current, "__dict__", {}))  # Its modules' versions.
        return state

    def _check_shapes(self, name: str, nodes: dict[str, Any], current: Mapping[str, Any]) -> None:
        for key in sorted(nodes.keys() ^ current.keys()):
            self._refuse(f"{'this job has no' if key in nodes else 'it has no'} {name}.{key}")
        for key, tensor in current.items():
            saved = isinstance(nodes[key], dict) and (nodes[key].get("tensor") or nodes[key].get("dtensor"))
            if saved:
                shape = saved.get("shape") or self._part_with(saved["name"]).entries[saved["name"]]["shape"]
                if list(tensor.shape) != shape and tensor.numel():
                    self._refuse(f"{name}.{key} has the shape {shape}, and here {list(tensor.shape)}")

    def _parameters_by_index(self, name: str, optimizer: Any, nodes: dict[str, Any]) -> dict[int, Any]:
        """A new optimizer has no state, so each parameter stands as the pattern for all of its own."""
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        groups = [dict(group["dict"]) for group in nodes.get("param_groups", ())]
        if groups and (optimizer.defaults.keys() - groups[0].keys()) & {"betas", "momentum", "eps"}:
            self._refuse(f"{name} was another kind of optimizer")
        return {index: _Always(each) for index, each in enumerate(parameters)}

    def _part_with(self, name: str) -> Part:
        if name in self._own[self._rank].entries:
            return self._own[self._rank]
        if name not in self._shared:
            raise StateError(f"{self._source} lacks {name}. Bring its files back, or delete that folder")
        return self._shared[name]

    def _load(self, is_copied_later: bool, tag: str, saved: dict[str, Any], current: Any) -> torch.Tensor:
        name = saved["name"]
        if tag == "dtensor":
            return self._load_shard(saved, current)
        tensor = self._part_with(name).tensor(name)
        every_ranks = (part.tensor(name) for part in self._own.values())
        if self.resized and name in self._state["from_rank_0"]:
            tensor = self._own[0].tensor(name)
        elif self.resized and name not in self._shared and not have_same_bits(every_ranks):
            self._refuse_resize(name)
        if _sharded.is_dtensor(current) and current.shape == tensor.shape and tensor.ndim:
            whole = {"name": name, "shape": list(tensor.shape)}
            layout = current.device_mesh, tuple(current.placements)
            return _sharded.wrap(
                _sharded.cut(whole, [(tensor, [0] * tensor.ndim)], layout), whole["shape"], *layout
            )
        return (
            tensor
            if is_copied_later and is_like(current, tensor) and "_extra_state" not in name
            else _copy(tensor, saved)
        )

    def _load_shard(self, saved: dict[str, Any], current: Any) -> torch.Tensor:
        name = saved["name"]
        shards = (
            (part.tensor(name), self._states[rank]["offsets"][name]) for rank, part in self._own.items()
        )
        if not _sharded.is_dtensor(current):
            if not torch.is_tensor(current):
                raise StateError(
                    f"cannot restore {name}: this job has no DTensor in its place to show its mesh"
                )
            return _sharded.cut(saved, shards, None)
        layout = current.device_mesh, _sharded.placements_for(saved, current)
        own = self._own[self._rank].tensor(name)
        if not self.resized and _sharded.is_in_place(saved, own, self._state["offsets"][name], *layout):
            return _sharded.wrap(own.clone(), saved["shape"], *layout)
        return _sharded.wrap(_sharded.cut(saved, shards, layout), saved["shape"], *layout)

    def _refuse_resize(self, name: str) -> NoReturn:
        raise StateError(
            f"cannot restore {name} on another number of ranks: it differed between the {self.ranks} that "
            f"kept it, and is no DTensor. Go on with {self.ranks} ranks"
        )


class _Always(dict):  # type: ignore[type-arg]
    """Has one value for every key."""

    def __init__(self, value: object) -> None:
        self._value = value

    def get(self, *_: object) -> object:
        return self._value


def _copy(tensor: torch.Tensor, saved: dict[str, Any]) -> torch.Tensor:
    device = "cuda" if "device" in saved and torch.cuda.is_available() else "cpu"
    stride = saved.get("stride") or tensor.stride()
    return torch.empty_strided(tensor.shape, stride, dtype=tensor.dtype, device=device).copy_(tensor)
