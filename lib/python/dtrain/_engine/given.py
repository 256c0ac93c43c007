"""Turns the arguments of dtrain.fit into a job file's text."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from .._errors import JobError
from .sections import name_of

_COMPONENT = re.compile(
    r"model|teacher|(stages\.\d+\.)?loss(\.\d+)?|data\.(train|eval|test)(\.transforms(\.\d+)?|\.collate)?"
)


def describe_job(job: Mapping[str, Any], sections: dict[str, Any]) -> Any:
    """Adds to `sections`, by their dotted names, those that have Python objects in them.

    An object is a section of its own, or else the `type` of one that has more keys.
    """
    return _describe(job, "", sections)


def _describe(value: Any, name: str, sections: dict[str, Any]) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    is_data = name in ("data.train", "data.eval", "data.test")
    if isinstance(value, (list, tuple)) and not is_data:
        return [_describe(each, f"{name}.{place}", sections) for place, each in enumerate(value)]
    is_component = bool(_COMPONENT.fullmatch(name))
    if value is None or isinstance(value, (str, int, float)):
        return value
    if type(value) is not dict:
        if is_component:
            return _describe({"type": value}, name, sections)
        if name.endswith(("optimizer", "scheduler")):
            raise JobError(
                f"{name} is a {type(value).__name__}, and the engine runs its own. Give its keys, as in "
                'optimizer={"type": "AdamW", "lr": 1e-3}'
            )
        return value.item() if getattr(value, "ndim", None) == 0 else name_of(value)
    kind = value.get("type", "")
    if is_component and (not isinstance(kind, str) or "." in kind):
        sections[name] = value
        value = {**value, "type": kind if isinstance(kind, str) else name_of(kind)}
    return {key: _describe(each, f"{name}.{key}".lstrip("."), sections) for key, each in value.items()}
