"""protect() for transformers.Trainer.

A commit falls at the beginning of a step, when the last one has been logged, evaluated and saved. To resume,
the trainer is given a checkpoint that has only its counters, and the rest is loaded as training begins.
"""

from __future__ import annotations

import functools
import itertools
import json
import numbers
import os
import tempfile
from typing import Any

from transformers import TrainerCallback

from ._committer import END_PATIENCE_SECONDS, Committer
from ._data import Place, length_of
from ._errors import StateError
from ._log import TRIAL_FOLDER, figures

# The running sums behind the losses that it logs.
_SUMS = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos")
_LOGGED = ("loss", "grad_norm", "learning_rate", "eval_loss")


class _Stream:
    """Takes a loader without a length back to its place. The trainer counts its passes from 0 again."""

    def __init__(self, trainer: Any, place: Place, resumed: dict[str, Any]) -> None:
        self.first_epoch: int = resumed.get("epoch", 0)
        self._epoch: int = self.first_epoch
        self._place = place
        self._iterator: object = None
        self._get_batches, trainer.get_batch_samples = trainer.get_batch_samples, self._get_watched_batches
        set_epoch = getattr(place.loader, "set_epoch", None)
        if set_epoch and self.first_epoch:
            place.loader.set_epoch = lambda _: set_epoch(self._epoch)

    def begin(self, epoch: int) -> None:
        self._epoch = epoch

    def _get_watched_batches(self, iterator: Any, *arguments: Any, **options: Any) -> Any:
        if iterator is not self._iterator:
            self._iterator = iterator
            self._batches = itertools.islice(self._place.watch(iterator), self._place.used, None)
        return self._get_batches(self._batches, *arguments, **options)


class Protection(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, folder: str | os.PathLike[str] | None, objects: dict[str, Any]) -> None:
        if trainer.is_deepspeed_enabled:
            raise StateError(
                "dtrain.protect cannot keep DeepSpeed's state, which it hides. Use the trainer's checkpoints"
            )
        self._trainer, self._folder, self._objects = trainer, folder, objects
        self._epoch = -1
        self._accumulates = False
        self._checkpoint: tempfile.TemporaryDirectory[str] | None = None
        self._resumed: dict[str, Any] = {}
        self._stream: _Stream | None = None
        self._train = trainer.train
        trainer.train = functools.wraps(self._train)(functools.partial(self._protected_train))

    def _protected_train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        trainer = self._trainer
        trainer.train = self._train
        self._committer = Committer(self._folder, "transformers.Trainer")
        self._resumed = self._committer.notes
        self._ignores_skip = trainer.args.ignore_data_skip
        if self._resumed:
            self._checkpoint = tempfile.TemporaryDirectory(prefix="dtrain-")
            resume_from_checkpoint = self._checkpoint.name
            with open(
                os.path.join(resume_from_checkpoint, "trainer_state.json"), "w", encoding="utf-8"
            ) as file:
                file.write(self._resumed["trainer_state"])
            trainer._load_from_checkpoint = lambda *_, **__: None
            # It would skip as if a stream's first pass had never ended. It reads this before training begins.
            trainer.args.ignore_data_skip |= self._resumed["data"]["length"] is None
        trainer.callback_handler.callbacks.insert(0, self)
        try:
            return self._train(resume_from_checkpoint, *arguments, **options)
        finally:
            trainer.remove_callback(self)
            for name in ("_load_from_checkpoint", "get_batch_samples"):
                vars(trainer).pop(name, None)

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        trainer = self._trainer
        objects = {
            "model": trainer.model_wrapped,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
        }
        self._committer.attach({**self._objects, **objects})
        self._place = Place(train_dataloader)
        if length_of(train_dataloader) is None:
            self._stream = _Stream(trainer, self._place, self._resumed)
        if self._checkpoint is None:
            return
        self._checkpoint.cleanup()
        args.ignore_data_skip = self._ignores_skip
        vars(trainer).update(self._resumed["sums"])
        for name, callback in self._stateful_callbacks().items():
            vars(callback).update(self._resumed["callbacks"].get(name, {}))

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        resumed, self._resumed = self._resumed, {}
        self._epoch = int(state.epoch or 0) if self._stream is None else resumed.get("epoch", self._epoch + 1)
        if self._stream:
            self._stream.begin(self._epoch)
        if resumed and (resumed["ended_at"] == state.max_steps or state.global_step >= state.max_steps):
            # The trainer would take one more step before it looked at its flag.
            control.should_training_stop = True
            self._trainer.get_batch_samples = lambda *_, **__: ([], None)
        if not resumed:
            return self._place.begin()
        same_pass = resumed["epoch"] == self._epoch and resumed["ranks"] == self._committer.ranks.size
        if same_pass and not args.ignore_data_skip:
            self._place.set_epoch(self._epoch)
        else:
            resumed["data"] = {"used": 0, "fetched": 0, "length": None, "start": None, "ahead": []}
        self._place.resume(resumed, self._committer.ranks.size, drops=False)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._place.end_resume()
        if not self._accumulates:  # As it may across the end of a stream.
            self._committer.commit(state.global_step, self._notes, state.max_steps)

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._accumulates = True
        self._place.advance()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._accumulates = False
        state.epoch += self._stream.first_epoch if self._stream else 0
        self._place.advance()

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        names = [name for name in logs if name in _LOGGED or (TRIAL_FOLDER and name.startswith("eval_"))]
        figures.add({name: logs[name] for name in names if isinstance(logs[name], numbers.Real)})

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not args.load_best_model_at_end:  # Those weights are not the optimizer's.
            self._committer.force(
                state.global_step,
                lambda: {**self._notes(), "ended_at": state.max_steps},
                END_PATIENCE_SECONDS,
            )

    def _stateful_callbacks(self) -> dict[str, Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return {type(each).__name__: each for each in callbacks if callable(getattr(each, "state", None))}

    def _notes(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "epoch": self._epoch,
            "random": self._place.get_random(),
            "data": self._place.state(),
            "trainer_state": json.dumps(vars(trainer.state), default=float),
            "sums": {name: getattr(trainer, name) for name in _SUMS if hasattr(trainer, name)},
            "callbacks": {
                name: each.state().get("attributes", {}) for name, each in self._stateful_callbacks().items()
            },
            "ended_at": None,
        }
