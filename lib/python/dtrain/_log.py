"""Sends a script's numbers to the launcher."""

from __future__ import annotations

import atexit
import math
import os
import sys
import time
from collections.abc import Mapping
from typing import Any, SupportsFloat

_INTERVAL_SECONDS = 0.25
_MOST_NAMES = 100
_LONGEST_NAME = 100

# In a sweep's trial, the folder that is its own.
TRIAL_FOLDER = os.environ.get("DTRAIN_TRIAL", "")


class Figures:
    """Reading a tensor makes the host wait for the GPU, so a value is read only when it is sent."""

    def __init__(self) -> None:
        self._step = 0
        self._total_steps = 0
        self._counts_steps = True  # The optimizer's, or else the calls, until a committer tells of them.
        self._values: dict[str, SupportsFloat] = {}
        self._next_send = 0.0
        self._has_news = False
        atexit.register(self._send)

    def add(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if not hasattr(value, "__float__") or any(size != 1 for size in getattr(value, "shape", ())):
                raise TypeError(f"dtrain.log: {name} is not a single number, but {value!r:.80}")
            if name not in self._values:
                if len(self._values) == _MOST_NAMES or len(name) > _LONGEST_NAME:
                    raise ValueError(
                        f"dtrain.log takes {_MOST_NAMES} names of up to {_LONGEST_NAME} characters, "
                        f"and not {name!r:.120}"
                    )
                self._next_send = 0
            self._values[name] = value.detach().clone() if hasattr(value, "detach") else value
        if self._counts_steps:
            counter = getattr(sys.modules.get("_dtrain_probe"), "step_counter", None)
            self._step = getattr(counter, "count", 0) or self._step + 1
        if TRIAL_FOLDER and values:
            self._tell("scores", values=_finite({name: self._values[name] for name in values}))
        self._note_news()

    def reach(self, step: int, total_steps: int = 0) -> None:
        self._step, self._total_steps, self._counts_steps = step, total_steps, False
        self._note_news()

    def _note_news(self) -> None:
        self._has_news = True
        if time.monotonic() >= self._next_send:
            self._send()

    def _send(self) -> None:
        if _channel() is None or not self._has_news:
            return
        self._next_send, self._has_news = time.monotonic() + _INTERVAL_SECONDS, False
        self._values.update({name: float(value) for name, value in self._values.items()})
        values = _finite(self._values)
        self._tell("progress", loss=values.pop("loss", None), values=values)

    def _tell(self, kind: str, **fields: object) -> None:
        if _channel() is not None:
            _channel().send(kind, step=self._step, total_steps=self._total_steps, **fields)


def _channel() -> Any:
    return getattr(sys.modules.get("_dtrain_probe"), "worker_channel", None)


def _finite(values: Mapping[str, SupportsFloat]) -> dict[str, float | None]:
    numbers = {name: float(value) for name, value in values.items()}
    return {name: number if math.isfinite(number) else None for name, number in numbers.items()}


figures = Figures()


def log(by_name: Mapping[str, SupportsFloat | None] | None = None, **numbers: SupportsFloat | None) -> None:
    """Shows the latest of these in `dtrain status` and the report. Without the launcher it does nothing."""
    figures.add(
        {str(name): value for name, value in {**(by_name or {}), **numbers}.items() if value is not None}
    )
