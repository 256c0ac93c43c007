"""Notices a worker's first optimizer step, which ends its start."""

from __future__ import annotations

import sys
from collections.abc import Callable


def on_first_step(callback: Callable[[], None]) -> None:
    """torch must be loaded. Before 2.0 it has no hook for this, and `callback` is never called."""
    torch, module = sys.modules["torch"], sys.modules.get("torch.optim.optimizer")
    if module is None or not hasattr(module, "register_optimizer_step_post_hook"):
        return
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)
    waiting = [callback]

    def hook(*_: object) -> None:
        if is_compiling() or not waiting:
            return
        waiting.pop()()
        if (
            list(handle.hooks_dict_ref())[-1] == handle.id
        ):  # Only the last can go while they are being called.
            handle.remove()

    handle = module.register_optimizer_step_post_hook(hook)
