from __future__ import annotations

import os
from typing import Any, TypeVar

from ._errors import StateError

Trainer = TypeVar("Trainer")


def protect(trainer: Trainer, folder: str | os.PathLike[str] | None = None, **objects: Any) -> Trainer:
    """Keeps the state of the next train() of a transformers.Trainer, or fit() of a lightning.Trainer.

    After a failure that call goes on from the last commit. With a folder, so does a rerun. `objects` are kept
    too, as by State.
    """
    packages = {
        kind.__module__.partition(".")[0]: kind
        for kind in type(trainer).__mro__
        if kind.__name__ == "Trainer"
    }
    if "transformers" in packages:
        from ._transformers import Protection

        Protection(trainer, folder, objects)
    elif "lightning" in packages or "pytorch_lightning" in packages:
        from ._lightning import protect_lightning

        protect_lightning(
            trainer, folder, objects, "lightning.pytorch" if "lightning" in packages else "pytorch_lightning"
        )
    else:
        raise StateError(
            f"dtrain.protect takes a transformers.Trainer or a lightning.Trainer, "
            f"not a {type(trainer).__name__}. For a loop of your own, use dtrain.State"
        )
    return trainer
