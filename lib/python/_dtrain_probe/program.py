"""How an interpreter was started: all that a wrapper script may have arranged for it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from .origin import original

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NAMESPACES = ("mnt", "net", "pid", "user", "uts", "ipc")


def describe() -> dict[str, Any]:
    """Call it before any of the user's code has run. Its repr() is a literal."""
    import resource

    umask = os.umask(0)
    os.umask(umask)
    command = original("cmdline")
    arguments = len(sys.argv) - 1
    return {
        "program": (sys.executable, command[1 : len(command) - arguments]),
        "arguments": command[len(command) - arguments :],
        "variables": variables(),
        "folder": os.getcwd(),
        "umask": umask,
        "CPUs": sorted(os.sched_getaffinity(0)),
        "priority": os.nice(0),
        "limits": [resource.getrlimit(number) for number in range(16)],
        "ignored signals": [
            number for number in range(1, 32) if _signal.getsignal(number) == _signal.SIG_IGN
        ],
        "memory policy": _first_line("numa_maps").split()[1:2],
        "cgroup": _first_line("cgroup"),
        "process group": os.getpgrp(),
        "user": (os.geteuid(), os.getegid()),
        "namespaces": [os.stat(f"/proc/self/ns/{name}").st_ino for name in _NAMESPACES],
    }


def variables() -> dict[str, str]:
    return dict(entry.split("=", 1) for entry in original("environ") if "=" in entry)


def become(program: dict[str, Any], environment: dict[str, str]) -> None:
    """Replaces this process by that program, as far as it can be set up from here."""
    import resource

    os.chdir(program["folder"])
    os.umask(program["umask"])
    os.sched_setaffinity(0, program["CPUs"])
    os.nice(program["priority"] - os.nice(0))
    for number, limits in enumerate(program["limits"]):
        resource.setrlimit(number, limits)
    for number in program["ignored signals"]:
        _signal.signal(number, _signal.SIG_IGN)
    executable, command = program["program"]
    os.execve(executable, [executable, *command, *program["arguments"]], environment)


def _first_line(name: str) -> str:
    try:
        with open(f"/proc/self/{name}") as file:
            return file.readline()
    except OSError:
        return ""
