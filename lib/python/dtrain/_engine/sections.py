"""Calls what a section of the job names, with its other keys as arguments."""

from __future__ import annotations

import functools
import importlib
import inspect
import json
import os
import pkgutil
import re
from typing import Any

from .._errors import JobError

_PATH_KEY = re.compile("root|path|dir|file|folder")
_WRITTEN_KEY = re.compile("cache|out|log")


class Section:
    """Built once. `values` and `files` then hold what its keys add to the job's identity."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.values: dict[str, str] = {}
        self.files: dict[str, str] = {}

    def build(self, section: Any, name: str = "", may_be_function: bool = False) -> Any:
        """With `may_be_function`, a function that lacks arguments is not called, but bound to the others."""
        if not isinstance(section, dict):
            section = {"type": section}
        kind = section["type"]
        arguments = {
            key: self._read(each, f"{name}.{key}".lstrip("."))
            for key, each in section.items()
            if key != "type"
        }
        self.values[f"{name}.type".lstrip(".")] = kind if isinstance(kind, str) else name_of(kind)
        function = resolve(kind) if isinstance(kind, str) else kind
        if may_be_function and not isinstance(function, type) and not _can_call(function, arguments):
            return functools.partial(function, **arguments) if arguments else function
        return function(**arguments)

    def identity(self) -> dict[str, dict[str, str]]:
        return {"values": self.values, "files": self.files}

    def _read(self, value: Any, name: str) -> Any:
        if isinstance(value, dict) and (callable(value.get("type")) or "." in str(value.get("type", ""))):
            return self.build(value, name, may_be_function=True)
        if type(value) is dict and value:
            return {key: self._read(each, f"{name}.{key}") for key, each in value.items()}
        if type(value) is list and any(isinstance(each, (dict, list, str)) for each in value):
            return [self._read(each, f"{name}.{place}") for place, each in enumerate(value)]
        path = self._as_path(value, name)
        if path and not _WRITTEN_KEY.match(name.rpartition(".")[2]) and not self._holds_job(path):
            self.files[name] = path
        else:
            self.values[name] = json.dumps(value, default=name_of)
        return path if path and isinstance(value, str) else value

    def _as_path(self, value: Any, name: str) -> str:
        """A bare word, such as the train of `split: train`, is a path only if its key says so."""
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(text, str) or not text or not (_PATH_KEY.search(name) or re.search("[./]", text)):
            return ""
        path = os.path.join(self._folder, os.path.expanduser(text))
        if os.path.exists(path):
            return path
        # What a data set is about to download or write goes where the next run will look for it.
        return path if name.rpartition(".")[2] == "root" else ""

    def _holds_job(self, path: str) -> bool:
        """Such a folder has the job's output in it, and so changes with each run."""
        whole = os.path.realpath(path)
        inner = (os.path.realpath(each) for each in (self._folder, "."))
        return any(os.path.commonpath([whole, each]) == whole for each in inner)


def resolve(dotted: str) -> Any:
    """A module that exists and fails to load gives its own exception."""
    first = dotted.partition(".")[0]
    if not all(part.isidentifier() for part in dotted.split(".")) or "." not in dotted:
        raise JobError(f"{dotted!r} is not the name of a Python callable; write it as module.Name")
    try:
        importlib.import_module(first)
    except ModuleNotFoundError as error:
        if error.name != first:
            raise
        raise JobError(
            f"cannot find {dotted}: there is no module {first}. Put {first}.py beside the job file, or "
            "install it"
        ) from None
    try:
        return pkgutil.resolve_name(dotted)
    except AttributeError as error:
        missing = error
    module = dotted.rpartition(".")[0]
    try:
        importlib.import_module(module)  # resolve_name() hides why a submodule does not load.
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
    raise JobError(f"cannot find {dotted}: {missing}. Check its spelling")


def name_of(value: Any) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{getattr(named, '__module__', None) or 'builtins'}.{named.__qualname__}"


def _can_call(function: Any, arguments: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(**arguments)
    except (TypeError, ValueError):
        return False
    return True
