"""Tells the launcher what a Python worker's exit status cannot: exceptions, stacks and collectives.

It runs before the user's script, so it imports almost nothing up front, leaves no trace in the environment
or on the module path, and never raises into user code.
"""

from __future__ import annotations

import os
import sys

# For dtrain.log. None unless this process is a worker, and the second until it has loaded torch.
worker_channel: object = None
step_counter: object = None
# For dtrain.fit: the launcher's variables, which have been taken out of the environment.
launcher_variables: dict[str, str] = {}


def enter(folder: str) -> None:
    """Runs in place of `sitecustomize`, which was found in `folder`."""
    _leave_path(folder)
    _offer_package(folder)
    settings = {name: os.environ.pop(name) for name in _SETTINGS if name in os.environ}
    try:
        _run_shadowed_sitecustomize()
    finally:
        if "DTRAIN_CHANNEL" in settings:
            try:
                _attach(settings)
            except Exception:
                if "DTRAIN_SPARE" in settings and worker_channel is None:
                    os._exit(1)  # It has been dismissed, and would run the script as a rank that exists.


_SETTINGS = ("DTRAIN_CHANNEL", "DTRAIN_CHECK_INTERVAL", "DTRAIN_REGROUP", "DTRAIN_SPARE", "DTRAIN_HANDOVER")


def _leave_path(folder: str) -> None:
    entries = os.environ.get("PYTHONPATH", "").split(":")
    # The launcher ends its entry with a slash if PYTHONPATH was empty. A wrapper that has since added to it
    # would then have made an empty entry, which means the current folder.
    stands_for_empty = folder + "/" in entries and len(entries) > 1
    entries = ["" if entry == folder + "/" else entry for entry in entries if entry != folder]
    if any(entries) or len(entries) > 1:
        os.environ["PYTHONPATH"] = ":".join(entries)
    else:
        os.environ.pop("PYTHONPATH", None)

    place = sys.path.index(folder)
    sys.path[place : place + 1] = [os.getcwd()] if stands_for_empty and os.getcwd() not in sys.path else []
    sys.path_importer_cache.pop(folder, None)


def _offer_package(folder: str) -> None:
    """Lets `import dtrain` find the launcher's own, ahead of an installed one, with sys.path unchanged.

    It takes the place of the standard library's zip file, which is on the path and seldom exists.
    """
    from _frozen_importlib_external import FileFinder, SourceFileLoader

    for entry in sys.path:
        if entry.endswith(".zip") and not os.path.exists(entry):
            sys.path_importer_cache[entry] = FileFinder(folder + "/packages", (SourceFileLoader, [".py"]))
            return


def _run_shadowed_sitecustomize() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise RuntimeError("sitecustomize failed") from error
    finally:
        sys.modules.setdefault("sitecustomize", ours)  # The import that is running us looks for it.


def _attach(settings: dict[str, str]) -> None:
    records = "DTRAIN_SPARE" not in settings
    if "DTRAIN_HANDOVER" in settings:
        from .wrapper import offer_place

        records = offer_place(settings["DTRAIN_HANDOVER"])
    from .channel import Channel
    from .imports import ImportRecorder, ImportWatch
    from .reporter import Reporter

    global worker_channel
    worker_channel = channel = Channel(settings["DTRAIN_CHANNEL"])
    if "DTRAIN_SPARE" in settings:
        from .spare import wait_for_start

        wait_for_start(channel, settings["DTRAIN_SPARE"])
    launcher_variables.update(settings)
    is_first = os.environ.get("RANK") == "0" and os.environ.get("DTRAIN_ATTEMPT") == "0"
    if is_first and "ACCELERATE_MIXED_PRECISION" not in os.environ:  # Every launch of Accelerate's sets it.
        from . import accelerate_hint

        accelerate_hint.watch()
    may_restart = "DTRAIN_REGROUP" in settings
    reporter = Reporter(channel, float(settings.get("DTRAIN_CHECK_INTERVAL", 15)), may_restart)

    def on_torch() -> None:
        global step_counter
        step_counter = reporter.watch_torch(on_first_step)
        if not may_restart:
            watch.end()

    def on_first_step() -> None:
        if may_restart:
            watch.end()
            channel.send("stepped")

    watch = ImportWatch(ImportRecorder(channel) if may_restart and records else None, on_torch)
    watch.begin()
