"""protect() for lightning.Trainer.

A commit falls at the start of a batch that follows an update, when validation and checkpoints are done.
Lightning's own resuming would start the loader again, so its counters are set here instead.
"""

from __future__ import annotations

import functools
import importlib
import operator
import os
from typing import Any

from ._committer import END_PATIENCE_SECONDS, Committer
from ._data import Place
from ._errors import StateError


def protect_lightning(
    trainer: Any, folder: str | os.PathLike[str] | None, objects: dict[str, Any], package: str
) -> None:
    lightning = importlib.import_module(package)
    if isinstance(
        trainer.strategy, (lightning.strategies.DeepSpeedStrategy, lightning.strategies.FSDPStrategy)
    ):
        raise StateError(
            f"dtrain.protect cannot keep the state of {type(trainer.strategy).__name__}, which hides it. "
            "Use DDP or ModelParallelStrategy (FSDP2), or the trainer's checkpoints"
        )
    callback = type("Protection", (_Hooks, lightning.Callback), {})(folder, objects)
    trainer.callbacks.insert(0, callback)


class _Schedulers:
    """Callbacks may swap them, as StochasticWeightAveraging does at the start of an epoch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def _by_name(self) -> dict[str, Any]:
        schedulers = (each.scheduler for each in self._trainer.lr_scheduler_configs)
        return {f"{index}.{type(each).__name__}": each for index, each in enumerate(schedulers)}

    def state_dict(self) -> dict[str, Any]:
        return {name: each.state_dict() for name, each in self._by_name().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, scheduler in self._by_name().items():
            if name in state:
                scheduler.load_state_dict(state[name])


class _Hooks:
    def __init__(self, folder: str | os.PathLike[str] | None, objects: dict[str, Any]) -> None:
        self._folder, self._objects = folder, objects
        self._is_set_up = False
        self._resumed: dict[str, Any] = {}
        self._places: list[Place] = []
        self._step = 0  # At the start of the last batch.

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage != "fit" or self._is_set_up:
            return
        self._is_set_up, self._trainer = True, trainer
        self._committer = Committer(self._folder, "lightning.Trainer")
        self._resumed = self._committer.notes
        if self._resumed:
            trainer._checkpoint_connector.resume_start = lambda *_, **__: None  # A ckpt_path is older.
        self._process_dataloader = trainer.strategy.process_dataloader
        trainer.strategy.process_dataloader = self._on_loader

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        vars(trainer._checkpoint_connector).pop("resume_start", None)
        if not self._resumed:
            return
        for callback in trainer.callbacks:
            if self._resumed["callbacks"].get(callback.state_key):
                callback.load_state_dict(self._resumed["callbacks"][callback.state_key])
        if self._resumed["datamodule"]:
            trainer.datamodule.load_state_dict(self._resumed["datamodule"])

    def _on_loader(self, loader: Any) -> Any:
        loader = self._process_dataloader(loader)
        if self._trainer.training:
            self._places.append(Place(loader))
            self._places[-1].begin()
        return loader

    def on_train_start(self, trainer: Any, module: Any) -> None:
        objects = {**self._objects, "model": trainer.strategy.model, "precision": trainer.precision_plugin}
        objects.update((f"optimizer{index or ''}", each) for index, each in enumerate(trainer.optimizers))
        self._committer.attach({**objects, "schedulers": _Schedulers(trainer)})
        self._start_pass = trainer.fit_loop.epoch_loop.on_run_start
        trainer.fit_loop.epoch_loop.on_run_start = self._on_pass
        if self._resumed:
            self._restore_counters()
            for load in self._hooks("on_load_checkpoint"):
                load({**self._checkpoint(), **self._resumed["extra"]})
        if self._resumed and self._resumed["ended"]:
            trainer.should_stop = self._resumed["stopped"]
            if self._resumed["random"]:
                self._places[0].set_random(self._resumed["random"])
            self._resumed = {}
        self._step = trainer.global_step

    def _restore_counters(self) -> None:
        loop = self._trainer.fit_loop
        for name, state in self._resumed["counters"].items():
            operator.attrgetter(name)(loop).load_state_dict(state)
        loop.epoch_loop._batches_that_stepped = self._resumed["logged_steps"]
        for progress in (loop.epoch_progress, loop.epoch_loop.batch_progress):  # Both are begun again.
            progress.total.reset_on_restart()
            progress.current.reset_on_restart()
        loop.epoch_loop.batch_progress.is_last_batch = False

    def _on_pass(self, fetcher: Any) -> None:
        """Lightning has zeroed the epoch's counters, and starts the loader unless this is the first epoch."""
        trainer = self._trainer
        loaders = trainer.fit_loop._combined_loader.flattened
        self._places = self._places[-len(loaders) :]
        if len(loaders) > 1 and self._places[0].loader is not fetcher:
            self._places = [Place(fetcher)] * len(loaders)  # They go round at their own rates.
            self._places[0].begin()
        place = self._places[0]
        if not self._resumed:
            if trainer.current_epoch > 0:
                place.begin()
            self._start_watched_pass(fetcher)
            return
        epochs = trainer.fit_loop.epoch_progress.state_dict()
        self._restore_counters()
        trainer.fit_loop.epoch_progress.load_state_dict(epochs)
        assert self._committer.saved is not None
        self._committer.saved.load_into(self._committer.objects)  # Undoes a second on_train_epoch_start.
        place.resume(self._resumed, self._committer.ranks.size)
        if place.used != self._resumed["data"]["used"]:
            progress = trainer.fit_loop.epoch_loop.batch_progress.current
            progress.reset()
            place.used -= place.used % trainer.accumulate_grad_batches
            progress.increment_by(place.used)
        self._resumed = {}
        if trainer.current_epoch == 0:
            iter(fetcher)
        self._start_watched_pass(fetcher)
        if not place.sees_indices:
            fetcher.fetched -= place.used
            for _ in range(place.used):
                next(fetcher)

    def _start_watched_pass(self, fetcher: Any) -> None:
        self._start_pass(fetcher)
        if not self._places[0].sees_indices:
            fetcher.iterator = self._places[0].watch(fetcher.iterator)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._places[0].end_resume()
        if trainer.global_step != self._step:
            self._step = trainer.global_step
            self._committer.commit(self._step, self._notes, max(trainer.max_steps, 0))

    def on_train_batch_end(self, *_: Any) -> None:
        self._places[0].advance()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._committer.force(
            trainer.global_step, lambda: {**self._notes(), "ended": True}, END_PATIENCE_SECONDS
        )

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        trainer.callbacks = [each for each in trainer.callbacks if each is not self]
        vars(trainer.strategy).pop("process_dataloader", None)
        vars(trainer.fit_loop.epoch_loop).pop("on_run_start", None)

    def _checkpoint(self) -> dict[str, Any]:
        """What checkpoint hooks expect to find."""
        trainer = self._trainer
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "state_dict": trainer.lightning_module.state_dict(),
            "optimizer_states": [],
            "lr_schedulers": [],
            "callbacks": {},
        }

    def _hooks(self, name: str) -> list[Any]:
        """That hook of the module and of each callback that adds to checkpoints."""
        trainer, module = self._trainer, self._trainer.lightning_module
        owners = [(module, ()), *((each, (trainer, module)) for each in trainer.callbacks)]
        return [
            functools.partial(getattr(owner, name), *arguments)
            for owner, arguments in owners
            if not getattr(owner.on_save_checkpoint, "__qualname__", "").startswith(
                ("CheckpointHooks.", "Callback.")
            )
        ]

    def _extra(self) -> dict[str, Any]:
        """What those hooks add or replace."""
        hooks = self._hooks("on_save_checkpoint")
        standard = self._checkpoint() if hooks else {}
        checkpoint = dict(standard)
        for save in reversed(hooks):
            save(checkpoint)
        return {
            key: value
            for key, value in checkpoint.items()
            if key not in standard or value is not standard[key]
        }

    def _notes(self) -> dict[str, Any]:
        trainer = self._trainer
        counters = trainer.fit_loop.state_dict()
        return {
            "random": self._places[0].get_random(),
            "data": self._places[0].state(),
            "counters": {name: state for name, state in counters.items() if name.endswith("progress")},
            "logged_steps": trainer.fit_loop.epoch_loop._batches_that_stepped,
            "callbacks": {each.state_key: each.state_dict() for each in trainer.callbacks},
            "datamodule": trainer.datamodule.state_dict() if trainer.datamodule else {},
            "extra": self._extra(),
            "stopped": trainer.should_stop,
            "ended": False,
        }
