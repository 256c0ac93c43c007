"""Keeps a script's state through failures (docs/state.md), or trains its model (docs/python.md)."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

from ._errors import JobError, StateError
from ._fit import FitResult, fit
from ._log import log
from ._protect import protect

if TYPE_CHECKING:
    from ._state import State

__all__ = ["FitResult", "JobError", "State", "StateError", "fit", "log", "protect"]


def __getattr__(name: str) -> Any:
    """State needs torch, which takes seconds to import. A script that only logs need not have it."""
    if name != "State":
        raise AttributeError(f"module 'dtrain' has no attribute {name!r}")
    from ._state import State

    return State


# The launcher's copy is found without sys.path, which is all that a spawned child is told.
_FOLDER = os.path.dirname(os.path.dirname(__file__))
if _FOLDER not in sys.path and os.path.isdir(os.path.join(_FOLDER, "..", "_dtrain_probe")):
    sys.path.append(_FOLDER)
