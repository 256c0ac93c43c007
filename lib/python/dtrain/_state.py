"""Kept state for a loop of the script's own."""

from __future__ import annotations

import atexit
import collections
import functools
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from ._committer import END_PATIENCE_SECONDS, Committer
from ._data import Place, length_of
from ._errors import StateError
from ._random import RandomState, get_random, set_random
from ._sharded import local

Batch = TypeVar("Batch")


class State:
    """Restores `objects` from the last commit, if there is one, and keeps them from then on.

    Every rank makes one, with the same folder. An object has state_dict() and load_state_dict(), or is a dict
    or a torch.Generator. Without a folder, the state lasts as long as the launch. Raises StateError.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, **objects: Any) -> None:
        self._committer = Committer(folder, "dtrain.State")
        self._resumed = self._committer.notes
        self.step: int = self._committer.saved.step if self._committer.saved else 0
        """The commits so far."""
        self.epoch: int = self._resumed.get("epoch", 0)
        """The pass that batches() is in, or goes on with."""
        self._committer.attach(objects)
        if self._resumed.get("random"):
            set_random(self._resumed["random"])

        self._place: Place | None = None
        self._epochs_asked = 0
        self._commits_by_hand = False
        self._stepped: set[int] = set()
        self._has_hooks = False
        self._at_last_commit: tuple[list[int], RandomState] | None = None
        self._tensors = [
            local(each)
            for module in self._committer.objects.modules
            for each in (*module.parameters(), *module.buffers())
        ]
        self._pid = os.getpid()
        has_loader = any(hasattr(each, "__iter__") and hasattr(each, "dataset") for each in objects.values())
        self._commits_at_exit = folder is not None and bool(self._tensors) and not has_loader
        if self._commits_at_exit:
            self._watch_optimizers()
            atexit.register(self._on_exit)

    def commit(self, force: bool = False) -> None:
        """Call it on every rank just after an update. It copies the state only as often as is cheap.

        With `force` it copies now, and returns once all ranks have.
        """
        self._commits_by_hand = True
        self._commit()
        if force:
            self._committer.force(self.step, self._notes)
        if self._commits_at_exit and self._place is None:
            self._stepped.clear()
            self._at_last_commit = self._versions(), get_random()

    def batches(self, loader: Iterable[Batch], epochs: int = 1) -> Iterator[Batch]:
        """Goes on through `loader` until `epochs` passes are done in all, and commits after each update.

        It calls the sampler's set_epoch(). A loop that calls commit() itself gets no other commits.
        """
        if self.epoch < self._epochs_asked:  # The last loop was left with `break`.
            self.epoch = self._epochs_asked
            self.step += bool(self._stepped) and not self._commits_by_hand and self._has_updated()
        if 0 < epochs <= self.epoch:
            raise StateError(
                f"batches() was asked for {epochs} epochs in all, and {self.epoch} are done. To act "
                "between epochs, write `for epoch in range(state.epoch, EPOCHS)` around "
                "`state.batches(loader, epochs=epoch + 1)`. Join several loaders into one iterable"
            )
        self._watch_optimizers()
        self._at_last_commit, self._epochs_asked = None, epochs
        return self._batches(loader, epochs)

    def _batches(self, loader: Iterable[Batch], epochs: int) -> Iterator[Batch]:
        place = self._place if self._place is not None and self._place.loader is loader else Place(loader)
        ends_on_commit, loader_state, length = False, None, length_of(loader)
        for self.epoch in range(self.epoch, epochs):  # noqa: B020
            place.set_epoch(self.epoch)
            batches = self._begin_pass(place)
            self._place = place
            for batch in batches:
                place.advance()
                self._stepped.clear()
                step = self.step
                yield batch
                if not self._commits_by_hand and self._has_updated():
                    self._commit()
                ends_on_commit = self.step > step
                if ends_on_commit and place.has_state and length in (None, place.used):
                    loader_state = (
                        place.loader.state_dict()
                    )  # Once it has run out, it would begin a new pass.
        if ends_on_commit:
            self._committer.force(
                self.step, lambda: {**self._notes(), "loader": loader_state}, END_PATIENCE_SECONDS
            )
        self.epoch = max(self.epoch, epochs)

    def _begin_pass(self, place: Place) -> Iterator[Any]:
        resumed, self._resumed = self._resumed, {}
        if not resumed.get("data") or resumed["epoch"] != self.epoch:
            place.begin()
            return (
                iter(place.loader)
                if place.sees_indices or place.has_state
                else place.watch(iter(place.loader))
            )
        place.resume(resumed, self._committer.ranks.size)
        if place.has_state and resumed["ranks"] == self._committer.ranks.size:
            place.loader.load_state_dict(resumed["loader"])
            # Accelerate's would begin the next pass.
            has_ended = hasattr(place.loader, "base_dataloader") and place.used == resumed["data"]["length"]
            batches = iter(() if has_ended else place.loader)
        else:
            batches = iter(place.loader) if place.sees_indices else place.watch(iter(place.loader))
            collections.deque(itertools.islice(batches, 0 if place.sees_indices else place.used), maxlen=0)
        if not place.sees_indices:
            place.end_resume()
        return batches

    def _commit(self) -> None:
        self.step += 1
        self._committer.commit(self.step, self._notes)

    def _notes(self) -> dict[str, Any]:
        if self._place is None:
            return {**self._resumed, "epoch": self.epoch, "random": get_random()}
        loader = self._place.loader.state_dict() if self._place.has_state else None
        return {
            "epoch": self.epoch,
            "random": self._place.get_random(),
            "data": self._place.state(),
            "loader": loader,
        }

    def _watch_optimizers(self) -> None:
        for index, optimizer in enumerate(() if self._has_hooks else self._committer.objects.optimizers):
            if not hasattr(optimizer, "register_step_post_hook"):
                raise StateError(
                    "dtrain.State needs PyTorch 2.0 or later to see an optimizer's steps. Upgrade it"
                )
            optimizer.register_step_post_hook(functools.partial(self._on_step, index))
        self._has_hooks = True

    def _on_step(self, index: int, *_: object) -> None:
        self._stepped.add(index)

    def _has_updated(self) -> bool:
        """An optimizer has stepped on this batch, and none is left in the middle of an accumulation."""
        optimizers = self._committer.objects.optimizers
        idle = (each for index, each in enumerate(optimizers) if index not in self._stepped)
        parameters = (
            parameter for each in idle for group in each.param_groups for parameter in group["params"]
        )
        return not optimizers or (bool(self._stepped) and all(each.grad is None for each in parameters))

    def _versions(self) -> list[int]:
        return [each._version for each in self._tensors]

    def _on_exit(self) -> None:
        """Keeps the last commit() for a rerun, unless the script has failed or changed its model since."""
        if self._at_last_commit is None or os.getpid() != self._pid or hasattr(sys, "last_value"):
            return
        versions, random = self._at_last_commit
        if versions == self._versions() and not self._stepped:
            self._committer.finish(self.step, lambda: {**self._notes(), "random": random})
