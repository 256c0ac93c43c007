"""A spare interpreter: loads the script's packages, waits, and then runs it as if it had just started."""

from __future__ import annotations

import ast
import gc
import os
import sys
from typing import Any, NoReturn

from . import program, wrapper
from .channel import Channel
from .origin import original
from .preload import Obstacle, Preload


def wait_for_start(channel: Channel, role: str) -> None:
    """Returns as a worker of a new attempt, or starts over in a fresh interpreter.

    `role` is the value of DTRAIN_SPARE: 1 from the launcher, or else what a waiter gives its spare.
    """
    environment, order = program.variables(), _receive(channel)
    if order["program"] and role == "1":
        wrapper.run_waiter(channel, ast.literal_eval(order["program"]))
    handover = wrapper.Handover(role) if order["program"] else None
    preload = Preload([ast.literal_eval(step) for step in order["steps"]])
    try:
        preload.run()
    except Obstacle as obstacle:
        seconds = sum(step["seconds"] for step in preload.steps[preload.taken :])
        channel.send("spare-limit", steps=preload.taken, seconds=seconds, obstacle=str(obstacle))
        if preload.is_spoilt:
            _start_over(environment)
    except Exception as error:
        channel.send("spare-limit", steps=0, seconds=0, obstacle=f"a spare has failed ({error!r})")
        _start_over(environment)
    gc.collect()  # Or the first steps would pay for what the imports left.

    channel.send("spare-ready")
    variables = dict(entry.split("=", 1) for entry in _receive(channel)["environment"])
    if handover:
        return handover.wait(channel, variables, preload.obstacle_at_start)
    changed = {name: value for name, value in variables.items() if environment.get(name) != value}
    reason = preload.obstacle_at_start(set(changed))
    if reason:
        channel.send("cold-start", reason=reason)
        del environment["DTRAIN_SPARE"]
        _start_over({**environment, **changed})
    os.environ.update(changed)


def _receive(channel: Channel) -> dict[str, Any]:
    try:
        return channel.receive()
    except (EOFError, OSError):
        os._exit(1)


def _start_over(environment: dict[str, str]) -> NoReturn:
    os.execve(sys.executable, original("cmdline"), environment)
