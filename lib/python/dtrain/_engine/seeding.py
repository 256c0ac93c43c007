"""The generators that the user's code may draw from."""

from __future__ import annotations

import random
import sys

import torch


def seed(number: int) -> None:
    torch.default_generator.manual_seed(number)
    follow_torch()


def follow_torch() -> None:
    """Restarts Python's and NumPy's from the seed that torch's was last given."""
    number = torch.default_generator.initial_seed()
    random.seed(number)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(number % 2**32)
