"""Tells installed packages, which a spare may load early, from the user's own code, which it may not."""

from __future__ import annotations

import os
import sys

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
_PROJECT_FOLDER = os.path.dirname(os.path.dirname(__file__)) + "/"


class Origins:
    """Make one before Python has begun to look for the main module."""

    def __init__(self) -> None:
        self._main_package = original("cmdline")[-len(sys.argv)] if sys.argv[0] == "-m" else ""
        self._from_source: dict[str, set[str]] = {}

    def is_own(self, name: str, file: str) -> bool:
        package = name.partition(".")[0]
        if package == self._main_package.partition(".")[0] or package == "__main__":
            return True
        if is_standard(file) or file.startswith(_PROJECT_FOLDER):
            return False
        for marker in ("/site-packages/", "/dist-packages/"):
            if marker in file:
                folder = file[: file.rindex(marker)] + marker
                if folder not in self._from_source:
                    self._from_source[folder] = _installed_from_source(folder)
                return package in self._from_source[folder]
        return True


def is_standard(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file


def original(name: str) -> list[str]:
    """The `cmdline` or `environ` that this process was started with."""
    with open(f"/proc/self/{name}", "rb") as file:
        return [os.fsdecode(entry) for entry in file.read().split(b"\0")[:-1]]


def stamp(path: str) -> tuple[int, int] | None:
    """Changes when the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def dotenv_files(caller: str) -> list[str]:
    """Where load_dotenv() looks, when that file calls it."""
    folders = os.path.abspath(caller).split("/")
    return ["/".join([*folders[:depth], ".env"]) for depth in range(len(folders) - 1, 0, -1)]


def _installed_from_source(folder: str) -> set[str]:
    """The packages that `pip install .` put there, from a folder that is still on this machine."""
    packages: set[str] = set()
    for entry in os.listdir(folder):
        if not entry.endswith(".dist-info"):
            continue
        try:
            with open(f"{folder}{entry}/direct_url.json", "rb") as file:
                source = file.read().partition(b'"file://')[2].partition(b'"')[0]
            if os.path.isdir(source.replace(b"%20", b" ")):
                with open(f"{folder}{entry}/RECORD", "rb") as file:
                    packages.update(os.fsdecode(line).split("/")[0].split(".")[0] for line in file)
        except OSError:
            continue
    return packages
