from __future__ import annotations

from typing import NamedTuple


class Ranks(NamedTuple):
    rank: int
    size: int
    # Among the ranks that divide one copy of the replicated tensors.
    local_rank: int
    local_size: int
