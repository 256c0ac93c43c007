"""What State and protect() share: finding the last commit, restoring it, and making new ones."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from ._errors import StateError
from ._folder import Folder
from ._launcher import ADDRESS_VARIABLE, Launcher
from ._log import TRIAL_FOLDER, figures
from ._objects import Objects, Snapshot
from ._ranks import Ranks
from ._saved import Saved

# For a commit at the end of a loop, which ranks with uneven data do not reach together.
END_PATIENCE_SECONDS = 60


class Committer:
    """Making one waits for all ranks. `kind` says whose notes it keeps."""

    def __init__(self, folder: str | os.PathLike[str] | None, kind: str) -> None:
        if not isinstance(folder, (str, os.PathLike, type(None))):
            raise StateError(
                f"the folder for state is a {type(folder).__name__}. Give objects by name, as model=model"
            )
        path = os.path.abspath(os.path.expanduser(folder)) if folder is not None else ""
        if path and TRIAL_FOLDER and not f"{path}/".startswith(f"{TRIAL_FOLDER}/"):
            path = os.path.join(TRIAL_FOLDER, "state", path[1:])  # Or one trial would resume from another.
        self._store = Launcher(path) if ADDRESS_VARIABLE in os.environ else Folder(path) if path else None
        self._kind = kind
        self.ranks = self._store.ranks if self._store else Ranks(0, 1, 0, 1)
        self.objects = Objects({}, self.ranks)
        self.saved = (
            Saved(self._store.parts, self._store.source, self.ranks)
            if self._store and self._store.parts
            else None
        )
        self.notes = self.saved.notes() if self.saved else {}
        if self._store and self.saved and self.notes["kind"] != kind:
            raise StateError(
                f"{self._store.source} was kept by {self.notes['kind']}, not by {kind}. Name another folder"
            )
        if self.saved and self.saved.is_new_rank:
            self.notes["random"] = None  # It keeps its own, or it would repeat another rank's numbers.

    def attach(self, objects: dict[str, Any]) -> None:
        """Restores them, if there is a commit. One that is None is left out."""
        self.objects = Objects({name: each for name, each in objects.items() if each is not None}, self.ranks)
        if self.saved:
            self.saved.restore_orders(self.objects)
            self.saved.load_into(self.objects)
        if isinstance(self._store, Launcher):
            self._store.overlap_with(self.objects.optimizers)

    def commit(self, step: int, notes: Callable[[], dict[str, Any]], total_steps: int = 0) -> None:
        self._reach(step, total_steps)
        if self._store:
            self._store.commit(step, functools.partial(self._take, step, notes))

    def force(self, step: int, notes: Callable[[], dict[str, Any]], patience: float | None = None) -> None:
        self._reach(step, 0)
        if self._store:
            self._store.force(step, functools.partial(self._take, step, notes), patience)

    def finish(self, step: int, notes: Callable[[], dict[str, Any]]) -> None:
        if self._store:
            self._store.finish(step, functools.partial(self._take, step, notes))

    def _reach(self, step: int, total_steps: int) -> None:
        self.saved = None  # Unmaps its files.
        figures.reach(step, total_steps)
        for replica in self.objects.replicas.values():
            replica.end_first_step()

    def _take(self, step: int, notes: Callable[[], dict[str, Any]], alike: bool) -> Snapshot:
        return self.objects.snapshot(step, {"kind": self._kind, "ranks": self.ranks.size, **notes()}, alike)
