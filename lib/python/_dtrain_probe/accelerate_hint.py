"""Tells a script that imports Accelerate of a saved configuration that is not in use."""

from __future__ import annotations

import os
import sys


class _Watch:
    """A finder of modules that finds none."""

    def __init__(self, path: str) -> None:
        self._path = path

    def find_spec(self, name: str, *_: object) -> None:
        # Not the package itself, which others look for without importing it.
        if name == "accelerate.accelerator" and self._path:
            advice = "To use it, add --config_file default"
            print(
                f"dtrain: Accelerate's saved configuration {self._path} is not in use. {advice}",
                file=sys.stderr,
            )
            self._path = ""


def watch() -> None:
    home = os.environ.get("HF_HOME", os.environ.get("XDG_CACHE_HOME", "~/.cache") + "/huggingface")
    path = os.path.expanduser(home + "/accelerate/default_config.yaml")
    if os.path.isfile(path):
        sys.meta_path.insert(0, _Watch(path))
