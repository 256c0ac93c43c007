"""The place in a pass over a data loader, and how to return to it."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ._random import RandomState, get_random, set_random

# Accelerate and Lightning may each fetch a batch ahead.
_HIDDEN_PREFETCH = 3


class Place:
    """A pass is repeated by starting its sampler with the same random state, and dropping indices.

    A loader may have loaded batches that training has not used yet. Where that happens in this process, the
    random state before each is kept too, so that they come out the same.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.used = 0  # Batches of this pass.
        self._base = getattr(loader, "base_dataloader", loader)  # Accelerate's wraps PyTorch's.
        self._start: dict[str, Any] | None = None
        self._ahead: collections.deque[RandomState] = collections.deque()
        self._to_repeat: list[RandomState] = []
        self._then: RandomState | None = None  # To set once the loader is where it was.
        self._is_resuming = False
        self._drops = True
        self._fetched = 0  # Through watch().
        self._repeats_from = 0
        self._awaits_sampler = False
        self._collators = _parts_of(self._base, ("collate_fn", "data_collator"))[1:]
        self.has_state = hasattr(self._base, "state_dict") and hasattr(self._base, "load_state_dict")
        self.sees_indices = (
            isinstance(self._base, DataLoader)
            and not isinstance(self._base.dataset, IterableDataset)
            and not self.has_state
            and type(loader).__name__ != "DataLoaderDispatcher"
        )
        if self.sees_indices:
            name = "sampler" if self._base.batch_sampler is None else "batch_sampler"
            inner = getattr(self._base, name)
            vars(self._base)[name] = _Indices(inner.inner if isinstance(inner, _Indices) else inner, self)
            self._base._iterator = None  # Persistent workers would keep the sampler that they have.

    def set_epoch(self, epoch: int) -> None:
        for each in _parts_of(self.loader):
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    def begin(self) -> None:
        """The loader is about to be iterated."""
        self.used, self._is_resuming, self._awaits_sampler = 0, False, True
        self._fetched = 0
        self._ahead.clear()
        if not self.sees_indices:
            self._start = self._get_start()

    def resume(self, notes: dict[str, Any], ranks: int, drops: bool = True) -> None:
        """In place of begin(). `notes` hold state() as "data". Unless `drops`, the caller skips."""
        saved = notes["data"]
        self.begin()
        self._is_resuming, self._drops, self._then = True, drops, notes["random"]
        self._start, self.used = saved["start"], saved["used"]
        self._repeats_from = saved["fetched"] - len(saved["ahead"])
        length = length_of(self.loader)
        if length == saved["length"] and (length is not None or ranks == notes["ranks"]):
            self._to_repeat = saved["ahead"] if ranks == notes["ranks"] else []
        elif ranks != notes["ranks"]:
            self.used = self.used * notes["ranks"] // ranks
        elif length is not None and saved["length"]:
            self.used = self.used * length // saved["length"]
        if not self.sees_indices:
            self._set_start()

    def end_resume(self) -> None:
        """The loader has given all that it had at the commit."""
        if self._then is not None:
            self.set_random(self._then)
        self._then = None

    def advance(self) -> None:
        self.used += 1
        if self._ahead and self.sees_indices:
            self._ahead.popleft()

    def state(self) -> dict[str, Any]:
        return {
            "used": self.used,
            "fetched": self._fetched,
            "length": length_of(self.loader),
            "start": self._start,
            "ahead": list(self._ahead),
        }

    def get_random(self) -> RandomState:
        """With the generators that collators have made for themselves."""
        generators = (getattr(each, "generator", None) for each in self._collators)
        states = [each.get_state() if isinstance(each, torch.Generator) else None for each in generators]
        return {**get_random(), "collators": states}

    def set_random(self, random: RandomState) -> None:
        set_random(random)
        for collator, state in zip(self._collators, random.get("collators", ())):
            if state is not None:
                collator.generator = getattr(collator, "generator", None) or torch.Generator()
                collator.generator.set_state(state)

    def watch(self, batches: Iterator[Any]) -> Iterator[Any]:
        """In place of follow(), for a loader that has to be read up to its place. The caller skips."""
        while True:
            if self._to_repeat and self._fetched >= self._repeats_from:
                self.set_random(self._to_repeat.pop(0))
            self._ahead.append(self.get_random())
            self._fetched += 1
            while len(self._ahead) > max(self._fetched - self.used, 0) + _HIDDEN_PREFETCH:
                self._ahead.popleft()
            try:
                batch = next(batches)
            except StopIteration:
                return
            yield batch

    def follow(self, sampler: Iterable[Any]) -> Iterator[Any]:
        if not self._awaits_sampler:  # Some other use of the loader.
            yield from sampler
            return
        self._awaits_sampler = False
        if self._is_resuming:
            self._set_start()
        self._start = self._get_start()
        indices = iter(sampler)
        for index in itertools.islice(indices, self.used):
            if not self._drops:
                yield index
        to_repeat, self._to_repeat = self._to_repeat, []
        for random, index in zip(to_repeat, indices):
            self.set_random(random)
            self._ahead.append(random)
            yield index
        if self._drops or self._base.num_workers == 0:
            self.end_resume()
        for index in indices:
            if self._base.num_workers == 0:
                self._ahead.append(self.get_random())
            yield index

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(each, "generator", None) for each in _parts_of(self.loader))
        return [each for each in found if isinstance(each, torch.Generator)]

    def _get_start(self) -> dict[str, Any]:
        return {"random": self.get_random(), "generators": [each.get_state() for each in self._generators()]}

    def _set_start(self) -> None:
        if self._start is None:
            return
        self._then = self._then or self.get_random()
        self.set_random(self._start["random"])
        for generator, state in zip(self._generators(), self._start["generators"]):
            generator.set_state(state)


class _Indices:
    """Stands in for a loader's sampler."""

    def __init__(self, inner: Any, place: Place) -> None:
        vars(self).update(inner=inner, _place=place)

    def __iter__(self) -> Iterator[Any]:
        place: Place = self._place
        return place.follow(self.inner)

    def __len__(self) -> int:
        return len(self.inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.inner, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self.inner]),)  # A copy is the plain sampler.


def _parts_of(loader: Any, names: tuple[str, ...] = ("batch_sampler", "sampler", "dataset")) -> list[Any]:
    """The loader and what it holds under those names, once each and outermost first."""
    parts = [loader]
    for part in parts:
        for name in names:
            inner = getattr(part, name, None)
            inner = inner.inner if isinstance(inner, _Indices) else inner
            if inner is not None and not any(inner is each for each in parts):
                parts.append(inner)
    return parts


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None
