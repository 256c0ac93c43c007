"""The state of a process that both a script and the packages that it imports may depend on, or change."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd")
_HAS_GPU_DRIVER = os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd")

# Each is read from its module, once that has loaded.
_SHARED: dict[str, tuple[str, Any]] = {
    "the root logger": ("logging", lambda module: (module.root.level, list(module.root.handlers))),
    "the state of random": ("random", lambda module: module.getstate()),
    "NumPy's random state": ("numpy.random", lambda module: module.get_state()[1].tobytes()),
    "torch's random state": ("torch", lambda module: module.initial_seed()),
    "the start method": ("multiprocessing", lambda module: module.get_start_method(allow_none=True)),
}


class Snapshot:
    def __init__(self) -> None:
        self.variables = {
            os.fsdecode(name): os.fsdecode(value)
            for name, value in os.environ._data.items()  # type: ignore[attr-defined]
        }
        self.path = list(sys.path)
        self.filters = list(getattr(sys.modules.get("warnings"), "filters", ()))
        self.placement = {
            "working folder": os.getcwd(),
            "CPUs": os.sched_getaffinity(0),
            "priority": os.nice(0),
            "dlopen flags": sys.getdlopenflags(),
        }
        # What the last to set it decides, so that the order of the script and a package matters.
        self.shared: dict[str, object] = {
            f"the handler of signal {number}": _signal.getsignal(number) for number in (1, 2, 10, 12, 14, 15)
        }
        for what, (module, read) in _SHARED.items():
            if module in sys.modules and not getattr(sys.modules[module].__spec__, "_initializing", False):
                self.shared[what] = read(sys.modules[module])

    def changed_variables(self, before: Snapshot) -> dict[str, str | None]:
        names = {name for name, _ in self.variables.items() ^ before.variables.items()}
        return {name: self.variables.get(name) for name in sorted(names)}

    def changed_shared(self, before: Snapshot) -> list[str]:
        return [what for what, value in before.shared.items() if self.shared.get(what) != value]

    def added_to_path(self, before: Snapshot) -> list[tuple[int, str]] | None:
        """Arguments for sys.path.insert, or None if more than insertions has happened."""
        added, kept = [], list(before.path)
        for index, entry in reversed(list(enumerate(self.path))):
            if kept and entry == kept[-1]:
                kept.pop()
            elif isinstance(entry, str):  # The import system passes over any other.
                added.append((sys.maxsize if len(kept) == len(before.path) else index, entry))
        return None if kept else added[::-1]

    def added_filters(self, before: Snapshot) -> list[tuple[str, str, str, str, int]]:
        """Arguments for warnings.filterwarnings, with the name of a built-in category."""
        return [
            (action, _pattern(message), category.__name__, _pattern(module), line)
            for action, message, category, module, line in reversed(self.filters)
            if (action, message, category, module, line) not in before.filters
            and category.__module__ == "builtins"
        ]


def _pattern(expression: object) -> str:
    return str(getattr(expression, "pattern", expression) or "")


def has_opened_gpu() -> bool:
    if not _HAS_GPU_DRIVER:
        return False
    files = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return any(file.startswith(_GPU_DEVICES) for file in files)
