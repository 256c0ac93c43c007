"""Stacks as the user should see them: from their own code on."""

from __future__ import annotations

import itertools
import os
import traceback
from types import FrameType

_OURS = (os.path.dirname(os.path.dirname(__file__)) + "/", "<string>")


def format_traceback(error: BaseException) -> str:
    described = traceback.TracebackException.from_exception(error)
    described.stack[:] = _after_ours(described.stack) or described.stack
    return "".join(described.format())


def format_stack(frame: FrameType | None) -> str:
    """Empty unless the engine has called into other code."""
    frames = traceback.extract_stack(frame)
    inside = list(itertools.dropwhile(lambda each: each.name != "_serve", frames))
    return "".join(traceback.format_list(_after_ours(inside)))


def _after_ours(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    return [each for each in frames if not each.filename.startswith(_OURS)]
