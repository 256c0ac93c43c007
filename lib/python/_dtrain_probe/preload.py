"""Repeats the imports that a cold start recorded, for as long as that cannot change what the script sees."""

from __future__ import annotations

import builtins
import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from .imports import find_with_others, has_own_loader
from .origin import Origins, is_standard, stamp
from .process import Snapshot, has_opened_gpu
from .source import ANY_VARIABLE, PATH, Effect, Sources

_BELOW = "Move that below the import"


class Obstacle(BaseException):
    """Why a step cannot be taken early, with the remedy. A package's `except Exception` lets it pass."""


class _Reads(dict):  # type: ignore[type-arg]
    """Stands in for the data of os.environ, and notes which variables are asked for by name."""

    names: set[str]

    def __getitem__(self, name: bytes) -> Any:
        # items() and copy() go through every variable, as tqdm does to find its own.
        caller: Any = sys._getframe(1).f_back
        if caller.f_code.co_name not in ("__iter__", "copy"):
            self.names.add(os.fsdecode(name))
        return super().__getitem__(name)


class Preload:
    def __init__(self, steps: list[dict[str, Any]]) -> None:
        self.steps = steps
        self.taken = 0
        self.is_spoilt = False  # A step was begun that should not have been.
        self.readers: dict[str, str] = {}  # For each variable that matters, why.
        self._origins = Origins()
        self._looked_for: set[str] = set()
        self._own_files: dict[str, object] = {}
        self._stamps: dict[str, object] = {}
        self._folders: set[str] = set()
        self._violation = ""

        # What the user's code had done by the step at hand.
        self._set: set[str] = set()
        self._shared: set[str] = set()
        self._variables_before: dict[str, str | None] = {}
        self._entries: list[str] = []
        self._filters: list[object] = []

    def run(self) -> None:
        """Raises Obstacle at the first step that must be left to the script."""
        files = {file: _shown(file) for step in self.steps for file in step["files"]}
        try:
            sources = Sources(files)
        except (OSError, SyntaxError, ValueError, RecursionError) as error:
            raise Obstacle(f"the script's source cannot be read ({error})") from None
        sys.meta_path.insert(0, self)
        try:
            for step in self.steps:
                self._take(step, sources)
                self.taken += 1
        finally:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            self._undo_settings()

    def obstacle_at_start(self, changed: set[str]) -> str:
        """What rules out a warm start, now that these variables have new values."""
        for name in sorted(changed & set(self.readers)):
            return f"{name} has changed, and {self.readers[name]}"
        for file, known in self._stamps.items():
            if stamp(file) != known:
                return f"{_shown(file)} has changed"
        for folder in self._folders:
            for entry in _modules_in(folder):
                if entry.partition(".")[0] in self._looked_for:
                    return f"{_shown(os.path.join(folder, entry))} now hides a module"
        return ""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = find_with_others(self, name, path, target)
        file = spec.origin if spec is not None and spec.has_location else None
        if file and self._origins.is_own(name, file) and spec is not None:
            if not has_own_loader(spec):
                self._refuse(f"loads your {_shown(file)}")
            vars(spec.loader)["exec_module"] = lambda _: self._refuse(f"loads your {_shown(file)}")
            return spec
        self._looked_for.add(name)
        if file and not is_standard(file):
            self._stamps[file] = stamp(file)
        return spec

    def _refuse(self, what: str) -> NoReturn:
        self._violation = what
        raise Obstacle(what)

    def _take(self, step: dict[str, Any], sources: Sources) -> None:
        self._own_files.update(step["files"])
        self._stamps.update(step["files"])
        for file, known in step["files"].items():
            if stamp(file) != known:
                raise Obstacle(f"{_shown(file)} has changed")
        file, line, _ = step["stack"][-1] if step["stack"] else ("", 0, False)
        importer = f"{_shown(file)}:{line}" if file else "Python"
        is_statement = file in sources.modules and line in sources.modules[file].import_lines
        what = f"{importer if is_statement else 'a call at ' + importer} imports {step['module']}"
        effects = list(self._effects_before(step, sources))
        unfixed = self._repeat_settings(step, effects, what)
        # A setting made for later use comes before the modules that packages load on first use.
        patches = [effect for effect in effects if effect.patched and is_statement]

        self.is_spoilt = True
        before, modules = Snapshot(), set(sys.modules)
        read, used = self._import(step, what, watch_imports=bool(patches))
        after = Snapshot()
        is_native = any(_is_native(sys.modules.get(name)) for name in set(sys.modules) - modules)
        for name, setter in unfixed.items():  # What native code reads cannot be seen.
            if is_native or name in read or (read and name == ANY_VARIABLE):
                raise Obstacle(f"{setter} before {what}. {_BELOW}, or set it before the launch")
        for patch in patches:
            if patch.patched.partition(".")[0] in used:
                raise Obstacle(f"{patch.place} changes {patch.patched} before {what}. {_BELOW}")
        both = [*after.changed_variables(before), *after.changed_shared(before)]
        for name in (name for name in both if name in self._set | self._shared):
            raise Obstacle(f"{what}, which changes {name} after the script has. Import it at the top")
        self.readers.update((name, f"{step['module']} read it when {importer} imported it") for name in read)
        self.is_spoilt = False

    def _effects_before(self, step: dict[str, Any], sources: Sources) -> Iterator[Effect]:
        positions: dict[str, tuple[int, ...]] = {}
        running = ""
        for file, line, is_module in step["stack"]:
            running = file if is_module else running
            positions[running] = (*positions.get(running, ()), line)
        for file, module in sources.modules.items():
            for effect in module.effects if file in self._own_files else ():
                if file not in positions or effect.position < positions[file]:
                    yield effect

    def _repeat_settings(self, step: dict[str, Any], effects: list[Effect], what: str) -> dict[str, str]:
        """Returns the variables whose values may differ next time, each with what sets it."""
        if step["moved"]:
            raise Obstacle(
                f"the {step['moved'][0]} changed before {what}. Import it at the top of the script"
            )
        if step["opens_gpu"]:
            raise Obstacle(f"{what}, which opens a GPU. Import it last")
        fixed, unfixed = set(), {}
        for effect in effects:
            if effect.reads is None:
                for name in effect.names:
                    shown = "variables" if name == ANY_VARIABLE else name
                    unfixed[name] = f"{effect.place} sets {shown} in a way that may differ at a restart,"
            else:
                fixed |= effect.names
                self.readers.update((name, f"{effect.place} uses it") for name in effect.reads)
        self._set |= set(step["variables"])
        self._shared |= set(step["shared"])
        unfixed.update((name, f"a call sets {name}") for name in self._set - fixed - set(unfixed))

        added = step["path"]
        is_pythons = bool(added) and not self._entries and not getattr(sys.flags, "safe_path", False)
        if PATH in unfixed or added is None or (len(added) > is_pythons and PATH not in fixed):
            raise Obstacle(f"{unfixed.get(PATH, 'a call changes sys.path')} before {what}. Use PYTHONPATH")
        for index, entry in added:
            sys.path.insert(index, entry)
            self._entries.append(entry)
        self._folders.update(sys.path)
        for name, value in step["variables"].items():
            self._variables_before.setdefault(name, os.environ.get(name))
            _set_variable(name, value)
        for action, message, category, module, line in step["filters"]:
            count = len(warnings.filters)
            warnings.filterwarnings(action, message, getattr(builtins, category), module, line)
            self._filters += warnings.filters[: len(warnings.filters) - count]
        return unfixed

    def _undo_settings(self) -> None:
        """The script will make them itself."""
        for name, value in self._variables_before.items():
            _set_variable(name, value)
        for added, present in ((self._entries, sys.path), (self._filters, warnings.filters)):
            for entry in added:
                with contextlib.suppress(ValueError):
                    present.remove(entry)  # type: ignore[union-attr, arg-type]
        self._folders = {folder for folder in self._folders if not is_standard(folder + "/")}
        installed = {folder for folder in self._folders if folder.endswith("-packages")}
        self._stamps.update((folder, stamp(folder)) for folder in installed)
        self._folders -= installed
        self._looked_for -= {
            each.partition(".")[0] for folder in self._folders for each in _modules_in(folder)
        }

    def _import(self, step: dict[str, Any], what: str, watch_imports: bool) -> tuple[set[str], set[str]]:
        """Returns the variables that it read, and if asked the packages that it used."""
        environ: Any = os.environ
        reads = _Reads(environ._data)
        reads.names = set()
        used: set[str] = set()
        real_import = builtins.__import__

        def noting_import(name: str, *arguments: Any, **options: Any) -> ModuleType:
            used.add(name.partition(".")[0])
            return real_import(name, *arguments, **options)

        with contextlib.ExitStack() as undo:
            undo.callback(environ._data.update, reads)
            undo.callback(environ._data.clear)
            _replace(undo, environ, "_data", reads)
            _replace(undo, sys, "argv", [step["main"][0], *sys.argv[1:]])
            if step["main"][1]:
                _replace(undo, sys.modules["__main__"], "__file__", step["main"][1])
            if watch_imports:
                _replace(undo, builtins, "__import__", noting_import)
            if "torch.cuda" in sys.modules and hasattr(sys.modules["torch._C"], "_cuda_init"):
                _replace(undo, sys.modules["torch._C"], "_cuda_init", lambda: self._refuse("opens a GPU"))
            try:
                importlib.import_module(step["module"])
            except BaseException as error:
                if not step["failed"] and not self._violation:
                    self._violation = f"fails in a spare ({error!r})"
        if self._violation or has_opened_gpu():
            raise Obstacle(f"{what}, which {self._violation or 'opens a GPU'}. Import it last")
        return reads.names, used


def _replace(undo: contextlib.ExitStack, owner: object, name: str, value: object) -> None:
    if hasattr(owner, name):
        undo.callback(setattr, owner, name, getattr(owner, name))
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _is_native(module: ModuleType | None) -> bool:
    file = (
        object.__getattribute__(module, "__dict__").get("__file__") if isinstance(module, ModuleType) else ""
    )
    return isinstance(file, str) and file.endswith(tuple(EXTENSION_SUFFIXES)) and not is_standard(file)


def _modules_in(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for entry in os.scandir(folder or "."):
            is_package = entry.is_dir() and os.path.exists(entry.path + "/__init__.py")
            if is_package or entry.name.endswith((".py", ".pyc", ".so")):
                yield entry.name


def _shown(file: str) -> str:
    relative = os.path.relpath(file)
    return file if relative.startswith("..") else relative
