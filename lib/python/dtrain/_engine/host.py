"""The object through which the engine makes all others."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import json
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .._errors import JobError
from . import batch_norm, bridge, collating, data, identity, seeding, tracebacks
from .losses import Loss
from .models import Model
from .sections import Section

_calls = itertools.count()
_KINDS = {"model": Model, "dataset": data.Dataset, "transform": data.Transform}


class Host:
    """Serves the engine while it is entered. `given` has a script's sections, and is None for a job file."""

    def __init__(self, given: dict[str, Any] | None = None) -> None:
        self.model: Any = None
        self.raised: dict[str, BaseException] = {}
        """The latest exceptions, by the message that the engine was given."""
        self._given = given
        self.call = next(_calls)
        self._models: list[Model] = []
        self._eager = contextlib.ExitStack()
        self._entered = contextlib.ExitStack()
        self._thread = threading.get_ident()

    def __enter__(self) -> Host:
        bridge.objects[0] = self
        self._entered.enter_context(batch_norm.standing_in())
        self._entered.enter_context(_keeping_torch_s_settings())
        self._entered.callback(self.allow_compiling)
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.close()

    def build(self, kind: str, name: str, section: str, folder: str) -> dict[str, Any]:
        if kind == "model":
            seeding.follow_torch()
        else:
            seeding.seed(0)  # So that every rank makes the same.
        keys, built = json.loads(section), Section(folder)
        value = self._make(kind, name, keys, built)
        wrapped = Loss(value, keys["type"].startswith("torch.")) if kind == "loss" else _KINDS[kind](value)
        if isinstance(wrapped, Model):
            self._models.append(wrapped)
            self.model = value if name == "model" else self.model
            if "torch._dynamo" in sys.modules:  # The trial passes are not worth compiling for.
                self._eager.enter_context(torch.compiler.set_stance("force_eager"))
        return {"handle": bridge.hold(wrapped), **built.identity()}

    def pipeline(self, **plan: Any) -> dict[str, Any]:
        built, keys = Section(plan["folder"]), json.loads(plan["collate"])
        collate = (
            collating.collate if keys is None else self._make("collate", plan["collate_name"], keys, built)
        )
        if plan["dataset"] is None:
            get = data.built_in_samples(plan["callback"], plan["as_pillow"])
        else:
            get = bridge.objects[plan["dataset"]].samples.__getitem__
        transforms = [bridge.objects[each].function for each in plan["transforms"]]
        pipeline = data.Pipeline(plan["name"], get, transforms, collate if plan["collates"] else None)
        named = {
            kind: {f"collate.{key}": each[key] for key in each} for kind, each in built.identity().items()
        }
        return {"handle": bridge.hold(pipeline), **named}

    def release(self, handle: int) -> None:
        released = bridge.objects.pop(handle)
        if hasattr(released, "close"):
            released.close()

    def allow_compiling(self) -> None:
        self._eager.close()

    def backward(self, loss: torch.Tensor, gradient: torch.Tensor) -> None:
        torch.autograd.backward(loss, gradient)
        for model in self._models:
            model.adopt_buffers()

    def sources(self) -> dict[str, str]:
        return {
            **identity.sources(),
            **({} if self._given is None else identity.script_arguments(self.call)),
        }

    def stack(self) -> dict[str, str]:
        return {"text": tracebacks.format_stack(sys._current_frames().get(self._thread))}

    def describe_error(self, error: BaseException) -> dict[str, str]:
        place = vars(error).pop("dtrain_place", None)
        if isinstance(error, JobError):
            return {"refusal": f"{place}: {error}" if place else str(error)}
        message = f"{type(error).__name__}: {error}" + (f" (in {place})" if place else "")
        remote = vars(error).pop("dtrain_traceback", None)
        if place and hasattr(error, "add_note"):
            error.add_note(f"in {place}" + (f", whose process had this:\n{remote}" if remote else ""))
        self.raised = {**dict(list(self.raised.items())[-16:]), message: error}
        return {"error": message, "traceback": remote or tracebacks.format_traceback(error)}

    def _make(self, kind: str, name: str, keys: Any, built: Section) -> Any:
        given = (self._given or {}).get(name)
        is_function = kind in ("loss", "transform", "collate")
        if given is None:
            return built.build(keys, may_be_function=is_function)
        value = given["type"]
        is_object = isinstance(value, torch.nn.Module) or not (callable(value) or isinstance(value, str))
        if len(keys) > 1 or not (is_object or is_function and not isinstance(value, (type, str))):
            value = built.build({key: given[key] for key in keys}, may_be_function=is_function)
        else:
            built.values["type"] = keys["type"]
        if kind != "dataset":
            built.values["settings"] = identity.settings(getattr(value, "_orig_mod", value))
        return value


@contextlib.contextmanager
def _keeping_torch_s_settings() -> Iterator[None]:
    """On a GPU the engine asks for repeatable kernels, and works on a stream of its own."""
    repeatable = torch.are_deterministic_algorithms_enabled()
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    caches = torch.is_autocast_cache_enabled()
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caches)
        if torch.cuda.is_initialized():
            torch._C._set_deterministic_algorithms(repeatable, warn_only=warns)
            torch.cuda.default_stream().wait_stream(torch.cuda.current_stream())
            torch.cuda.set_stream(torch.cuda.default_stream())


@contextlib.contextmanager
def launcher_variables() -> Iterator[None]:
    """Gives the engine what the probe has taken out of the environment, and Python what a regroup has set."""
    hidden = dict(getattr(sys.modules.get("_dtrain_probe"), "launcher_variables", {}))
    hidden.pop("DTRAIN_SPARE", None)
    for name, value in hidden.items():
        os.putenv(name, value)  # In os.environ they would pass for the script's, which a spare cannot repeat.
    try:
        yield
    finally:
        for name in hidden:
            os.unsetenv(name)
        getenv = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.CDLL(None)))
        for name in list(os.environ):
            value = getenv(os.fsencode(name))
            if value is not None:
                os.environ[name] = os.fsdecode(value)


def may_regroup() -> bool:
    """A script that has a process group of its own would wait there for ranks that are in the engine."""
    return not (torch.distributed.is_available() and torch.distributed.is_initialized())


def become_worker(folder: str, job: str, words: list[str]) -> None:
    """For dtrain-worker, whose arguments are `words`. It does not return."""
    sys.argv[:] = [job]
    sys.path[0:1] = [os.path.dirname(os.path.abspath(job)), os.getcwd()]
    try:
        bridge.load(folder)
    except JobError as error:
        sys.exit(f"dtrain: {error}")
    with Host():
        bridge.operators.become_worker(["dtrain-worker", *words])
