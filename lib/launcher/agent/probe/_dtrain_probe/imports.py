"""Notices when a script imports torch, and whether a spare could have done so ahead of time.

Modules read variables, the module path and each other as they load. An import can be moved ahead only if
the script got to it without touching any of these.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

    from .channel import Channel

# Loading these before torch cannot change it. numpy is watched like torch, since it too reads variables.
_HARMLESS = ("_dtrain_probe", "__main__", "colorama", "tqdm", "typing_extensions", "yaml")


def script_stamp(path: str, first_entry: str) -> str:
    """Changes when the script does. `first_entry` is what Python put at the front of sys.path for it."""
    status = os.stat(path)
    return f"{status.st_mtime_ns}\n{status.st_size}\n{path}\n{first_entry}"


class _Surroundings:
    """What an import may depend on."""

    def __init__(self) -> None:
        self.environment = dict(os.environb)
        self.path = list(sys.path)
        self.modules = set(sys.modules)
        self.process = (os.getcwd(), os.sched_getaffinity(0), os.nice(0), sys.getdlopenflags())

    def obstacle(self, before: _Surroundings, torch_is_loaded: bool) -> str:
        changed = sorted(set(self.environment.items()) ^ set(before.environment.items()))
        if changed:
            return f"sets {os.fsdecode(changed[0][0])}"
        if self.path != before.path:
            return "changes sys.path"
        if self.process != before.process:
            return "changes its folder, CPUs, priority or loader flags"
        added = () if torch_is_loaded else sorted(self.modules - before.modules - {"numpy", "torch"})
        return next((f"imports {name}" for name in added if _could_alter_torch(name)), "")


def _could_alter_torch(name: str) -> bool:
    path = getattr(sys.modules.get(name), "__file__", None)
    if not path or name.partition(".")[0] in _HARMLESS:
        return False
    return not path.startswith(os.path.dirname(os.__file__) + "/") or "-packages/" in path


class ImportWatch:
    """A finder that finds nothing of its own, and leaves sys.meta_path once it has seen all it waits for."""

    def __init__(self, channel: Channel | None, on_torch: Callable[[], None]) -> None:
        """Without a channel there will be no spares, and it only waits for torch."""
        self._channel = channel
        self._on_torch = on_torch
        self._awaited = {"numpy", "torch", "torch._dynamo"} if channel else {"torch"}
        self._before = _Surroundings() if channel else None
        self._started = False
        self._busy = False

    def begin(self) -> None:
        if "torch" in sys.modules:
            self._awaited.discard("numpy")
            self._on_torch()
        self._awaited -= set(sys.modules)
        if self._awaited:
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._awaited or (self._busy and name != "torch"):
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        self._awaited.discard(name)
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        finally:
            self._awaited.add(name)  # Looking a module up is not yet importing it.
        # A loader that serves many modules, as a zip file's does, is not ours to change.
        if spec is not None and getattr(spec.loader, "name", None) == name:
            self._wrap(name, spec.loader)
        return spec

    def _wrap(self, name: str, loader: object) -> None:
        def exec_module(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            self._awaited.discard(name)
            obstacle = self._guarded(lambda: self._obstacle(name))
            was_busy, self._busy = self._busy, True
            try:
                loader.exec_module(module)  # type: ignore[attr-defined]
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # Hides this frame.
                raise
            finally:
                self._busy = was_busy
            self._guarded(lambda: self._loaded(name, obstacle))

        vars(loader)["exec_module"] = exec_module

    @staticmethod
    def _guarded(work: Callable[[], str | None]) -> str:
        try:
            return work() or ""
        except Exception as error:
            return f"cannot be followed ({error})"

    def _obstacle(self, name: str) -> str:
        if self._before is None:
            return ""
        if not self._started and not getattr(sys.flags, "safe_path", False):
            # Python adds the script's folder after the probe has run.
            self._before.path.insert(0, sys.path[0])
        self._started = True
        return _Surroundings().obstacle(self._before, torch_is_loaded=name == "torch._dynamo")

    def _loaded(self, name: str, obstacle: str) -> None:
        if name == "torch":
            self._awaited.discard("numpy")
            self._on_torch()
        self._awaited -= set(sys.modules)
        if not self._awaited:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        if self._channel is not None:
            script = getattr(sys.modules["__main__"], "__file__", "")
            stamp = script_stamp(os.path.abspath(script), sys.path[0]) if script else ""
            obstacle = obstacle or ("" if script else "is not in a file")
            self._channel.send("imported", module=name, obstacle=obstacle, script_stamp=stamp)
            self._before = _Surroundings()
