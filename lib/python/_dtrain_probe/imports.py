"""Watches a script's imports: for torch, and to record what a spare can load ahead of the next start."""

from __future__ import annotations

import _thread
import os
import sys
import time

from .origin import Origins, dotenv_files, is_standard, stamp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from .channel import Channel


def find_with_others(
    finder: object, name: str, path: Sequence[str] | None, target: ModuleType | None
) -> ModuleSpec | None:
    """What the finders after `finder` find."""
    others = sys.meta_path[sys.meta_path.index(finder) + 1 :]  # type: ignore[arg-type]
    specs = (other.find_spec(name, path, target) for other in others if hasattr(other, "find_spec"))
    return next(filter(None, specs), None)


def has_own_loader(spec: ModuleSpec) -> bool:
    """A loader that serves many modules, as a zip file's does, is not ours to change."""
    return getattr(spec.loader, "name", None) == spec.name


def _quoted(text: str) -> str:
    """As JSON. The script may have a json.py of its own, and has perhaps not imported that yet."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


class ImportRecorder:
    """Sends a step for each installed module that is imported other than by the loading of another.

    A step is a dict. It holds the module, where the user's code was, and what had changed in the process
    since the step before.
    """

    def __init__(self, channel: Channel) -> None:
        from . import process, program

        self._process = process
        self._channel = channel
        self._origins = Origins()
        self._before = process.Snapshot()
        self._own_files: set[str] = set()
        self._new_files: dict[str, object] = {}
        executable, description = os.fsencode(sys.executable).decode(), _quoted(ascii(program.describe()))
        channel.send_line(
            f'{{"type":"interpreter","path":{_quoted(executable)},"description":{description}}}'
        )

    def is_step(self, name: str, file: str) -> bool:
        if not self._origins.is_own(name, file):
            return True
        self._note_own(file)
        return False

    def begin(self, name: str) -> dict[str, Any]:
        self._channel.send_line('{"type":"importing"}')
        now, before = self._process.Snapshot(), self._before
        stack = self._own_stack()
        for file, _, _ in stack if name == "dotenv" else ():
            self._new_files.update((each, stamp(each)) for each in dotenv_files(file))
        return {
            "module": name,
            "stack": stack,
            "files": self._new_files,
            "main": (sys.argv[0], getattr(sys.modules["__main__"], "__file__", None)),
            "variables": now.changed_variables(before),
            "path": now.added_to_path(before),
            "filters": now.added_filters(before),
            "shared": now.changed_shared(before),
            "moved": [what for what, value in now.placement.items() if before.placement[what] != value],
            "had_gpu": self._process.has_opened_gpu(),
            "seconds": time.perf_counter(),
        }

    def end(self, step: dict[str, Any], file: str, failed: bool) -> None:
        step["seconds"] = time.perf_counter() - step["seconds"]
        step["opens_gpu"] = not step.pop("had_gpu") and self._process.has_opened_gpu()
        step["failed"] = failed
        seconds = 0 if is_standard(file) else step["seconds"]
        self._channel.send_line(f'{{"type":"imported","step":{_quoted(ascii(step))},"seconds":{seconds:f}}}')
        self._before = self._process.Snapshot()
        self._new_files = {}

    def is_from_own_code(self, error: BaseException) -> bool:
        """A signal handler may raise while the probe is at work."""
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename not in self._own_files:
            trace = trace.tb_next
        return trace is not None

    def _note_own(self, file: str) -> None:
        if file not in self._own_files:
            self._own_files.add(file)
            self._new_files[file] = stamp(file)

    def _own_stack(self) -> list[tuple[str, int, bool]]:
        """The file and line of each of the user's frames, outermost first, and whether it is a module's."""
        stack = []
        frame: Any = sys._getframe()
        while frame is not None:
            file = frame.f_code.co_filename
            if frame.f_globals.get("__name__") == "__main__" and os.path.isfile(file):
                self._note_own(file)
            if file in self._own_files:
                stack.append((file, frame.f_lineno, frame.f_code.co_name == "<module>"))
            frame = frame.f_back
        return stack[::-1]


class ImportWatch:
    """A finder that finds nothing of its own. It leaves sys.meta_path once the start is over."""

    def __init__(self, recorder: ImportRecorder | None, on_torch: Callable[[], None]) -> None:
        self._recorder = recorder
        self._on_torch = on_torch
        self._thread = _thread.get_ident()
        self._in_step = False

    def begin(self) -> None:
        sys.meta_path.insert(0, self)
        if "torch" in sys.modules:
            self._on_torch()

    def end(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (name != "torch" and not self._records()) or self not in sys.meta_path:
            return None
        spec = find_with_others(self, name, path, target)
        if spec is not None and has_own_loader(spec):
            self._wrap(spec)  # Looking a module up is not yet importing it.
        return spec

    def _records(self) -> bool:
        return self._recorder is not None and not self._in_step and _thread.get_ident() == self._thread

    def _wrap(self, spec: ModuleSpec) -> None:
        loader: Any = spec.loader
        file = spec.origin or ""
        is_step = self._guarded(lambda recorder: recorder.is_step(spec.name, file))
        if not is_step and spec.name != "torch":
            return

        def exec_module(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            step = is_step and self._guarded(lambda recorder: recorder.begin(spec.name))
            was_in_step, failed = self._in_step, True
            self._in_step = was_in_step or bool(step)
            try:
                loader.exec_module(module)
                failed = False
                if spec.name == "torch":
                    self._tell_of_torch()
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # Hides this frame.
                raise
            finally:
                self._in_step = was_in_step
                if step:
                    self._guarded(lambda recorder: recorder.end(step, file, failed))

        vars(loader)["exec_module"] = exec_module

    def _tell_of_torch(self) -> None:
        try:
            self._on_torch()
        except Exception:
            return

    def _guarded(self, work: Callable[[ImportRecorder], Any]) -> Any:
        """The steps so far stay true if the recording ends here."""
        if self._recorder is None or not self._records():
            return None
        self._in_step = True
        try:
            return work(self._recorder)
        except Exception as error:
            recorder, self._recorder = self._recorder, None
            if recorder.is_from_own_code(error):
                raise
            return None
        finally:
            self._in_step = False
