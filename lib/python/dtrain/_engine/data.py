"""Data sets and transforms that are the user's, and the pipeline that makes batches of them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._errors import JobError
from . import bridge, collating, identity, seeding
from .processes import Processes


class Dataset:
    def __init__(self, samples: Any) -> None:
        kind = type(samples).__name__
        if isinstance(samples, torch.utils.data.DataLoader):
            raise JobError("it is a DataLoader, and the engine does that work. Give its dataset")
        if isinstance(samples, Mapping) and 0 not in samples:
            raise JobError(f"it is a {kind} of {', '.join(map(str, samples))}; give one of those")
        is_indexed = hasattr(samples, "__len__") and hasattr(samples, "__getitem__")
        if not is_indexed or isinstance(samples, torch.utils.data.IterableDataset):
            raise JobError(
                f"{kind} is a stream, and a step's samples must follow from its number. Give a data set that "
                "has __len__ and __getitem__"
            )
        self.samples = samples

    def facts(self) -> dict[str, Any]:
        classes = getattr(self.samples, "classes", None)
        return {
            "size": len(self.samples),
            "classes": [str(each) for each in classes] if isinstance(classes, (list, tuple)) else [],
            "contents": identity.contents(self.samples),
        }


class Transform:
    def __init__(self, function: Any) -> None:
        if not callable(function):
            raise JobError(f"it gives a {type(function).__name__}, which cannot be called as a transform")
        self.function = function

    def facts(self) -> dict[str, str]:
        is_normalize = type(self.function).__name__ == "Normalize"
        return {"value_change": repr(self.function) if is_normalize else ""}


class Pipeline:
    """The engine's loading threads each have a process. Its main thread loads for itself."""

    def __init__(
        self,
        name: str,
        get: Callable[[int], Any],
        transforms: list[Callable[[Any], Any]],
        collate: Callable[[list[Any]], Any] | None,
    ) -> None:
        """Without `collate` it gives samples."""
        self._name, self._get, self._transforms, self._collate = name, get, transforms, collate
        self._processes: Processes | None = None
        self._main_thread = threading.get_ident()

    def start(self, processes: int) -> None:
        self._processes = Processes(self._load, processes, self._name)

    def close(self) -> None:
        if self._processes:
            self._processes.close()

    def load(self, indices: list[int], seeds: list[int]) -> tuple[Any, ...]:
        """Inputs and targets in turn."""
        if self._processes is None or threading.get_ident() == self._main_thread:
            return self._load(indices, seeds)
        return self._processes.call(indices, seeds)  # type: ignore[no-any-return]

    @torch.no_grad()
    def _load(self, indices: list[int], seeds: list[int]) -> tuple[Any, ...]:
        samples = [self._sample(index, seed) for index, seed in zip(indices, seeds)]
        if self._collate is None:
            return tuple(collating.as_tensor(part) for each in samples for part in collating.split(each))
        try:
            return collating.split(self._collate(samples))
        except Exception as error:
            listed = ", ".join(map(str, indices[:4])) + (" and others" if len(indices) > 4 else "")
            vars(error)["dtrain_place"] = f"batching samples {listed} of {self._name}"
            raise

    def _sample(self, index: int, seed: int) -> Any:
        seeding.seed(seed)
        try:
            sample = self._get(index)
            for transform in self._transforms:
                is_pair = isinstance(sample, (list, tuple))
                sample = (transform(sample[0]), *sample[1:]) if is_pair else transform(sample)
        except Exception as error:
            vars(error)["dtrain_place"] = f"sample {index} of {self._name}"
            raise
        return sample


def built_in_samples(callback: int, as_pillow: bool) -> Callable[[int], Any]:
    return functools.partial(_built_in_sample, callback, as_pillow)


def _built_in_sample(callback: int, as_pillow: bool, index: int) -> tuple[Any, Any]:
    inputs, target = bridge.call_engine(callback, index=index)
    if as_pillow and _is_image(inputs):
        from PIL import Image

        return Image.fromarray(inputs.permute(1, 2, 0).numpy()), target
    return inputs / 255 if _is_image(inputs) else inputs, target / 255 if _is_image(target) else target


def _is_image(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.uint8 and value.ndim == 3
