"""Calls between Python and the engine, whose end is lib/engine/python/bridge.hpp.

The engine calls a method of an object that it holds, with trees as positional arguments and JSON as keywords.
The method returns a tuple of trees, or a dict that is JSON, or None.
"""

from __future__ import annotations

import itertools
import json
import os
import re
import shutil
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._errors import JobError
from . import trees

operators = torch.ops.dtrain
objects: dict[int, Any] = {}
"""By handle. The host's is 0."""
_handles = itertools.count(1)
_libraries: list[object] = []


def find_engine() -> str:
    launcher = os.path.realpath(shutil.which("dtrain") or "/bin/dtrain")
    prefixes = (sys.prefix, os.path.dirname(os.path.dirname(launcher)))
    folders = [os.environ.get("DTRAIN_ENGINE", ""), *(f"{each}/libexec/dtrain" for each in prefixes)]
    for folder in folders:
        if os.path.exists(f"{folder}/libdtrain_python.so"):
            return folder
    raise JobError("this dtrain has no training engine. Install it again, beside torch 2.11 or newer")


def load(folder: str) -> None:
    if _libraries:
        return
    with open(f"{folder}/libtorch-version") as file:
        wanted = file.read().strip()
    if not re.match(rf"{re.escape(wanted)}(?!\d)", torch.__version__):  # A nightly is as "2.11.0a0+5228986".
        raise JobError(
            f"the training engine was built for torch {wanted}, and {sys.executable} has "
            f"{torch.__version__}. Install torch=={wanted}, or install dtrain again from source"
        )
    try:
        torch.ops.load_library(f"{folder}/libdtrain_python.so")
    except OSError as error:
        raise JobError(
            f"cannot load the training engine: {error.__cause__ or error}. If libstdc++ is too old, set "
            f"LD_PRELOAD to the one that `ldd {folder}/dtrain-worker` shows"
        ) from None
    library = torch.library.Library("dtrain", "IMPL")
    library.impl("call_python", _serve, "CompositeImplicitAutograd")
    _libraries.append(library)


def hold(value: object) -> int:
    """Until the engine releases the handle."""
    handle = next(_handles)
    objects[handle] = value
    return handle


def call_engine(callback: int, *values: Any, **fields: Any) -> list[Any]:
    tensors: list[torch.Tensor] = []
    text = json.dumps({"trees": [trees.pack(each, tensors) for each in values], "fields": fields})
    text, tensors = operators.call_engine(callback, text, tensors)
    reply = json.loads(text)
    if "refusal" in reply:
        raise JobError(reply["refusal"])
    return [trees.unpack(each, tensors) for each in reply["trees"]]


def outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile cannot trace a call of the engine. It takes seconds to import where it is not in use."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


def _serve(handle: int, text: str, given: list[torch.Tensor]) -> tuple[str, list[torch.Tensor]]:
    call, tensors = json.loads(text), []  # type: Any, list[torch.Tensor]
    try:
        method = getattr(objects[handle], call["method"])
        result = method(*(trees.unpack(each, given) for each in call["trees"]), **call["fields"])
        values, fields = (result, {}) if isinstance(result, tuple) else ((), result or {})
        reply = {"trees": [trees.pack(each, tensors) for each in values], "fields": fields}
    except BaseException as error:
        reply = objects[0].describe_error(error)
    # Lone surrogates, as in file names that are not UTF-8, have no place in JSON.
    return json.dumps(reply, ensure_ascii=False).encode(errors="replace").decode(), tensors
