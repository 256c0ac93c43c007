"""What DistributedDataParallel guarantees of a model, and the state that it hides."""

from __future__ import annotations

import functools
from typing import Any

import torch


class Replica:
    """A model under DDP.

    DDP lays its buckets out anew in the order of the first backward pass, and with more than two ranks that
    decides how sums round. So that order is state.
    """

    def __init__(self, ddp: Any) -> None:
        self._ddp = ddp
        ignored = ddp.parameters_to_ignore
        self._parameters = [each for name, each in ddp.module.named_parameters() if name not in ignored]
        self._reduced = [each for each in self._parameters if each.requires_grad]
        self._order: dict[int, None] = {}
        self._hooks = []
        is_sparse = any(getattr(module, "sparse", False) is True for module in ddp.modules())
        rebuilds = hasattr(ddp, "reducer") and not (
            ddp.find_unused_parameters or ddp.static_graph or is_sparse
        )
        self._order_matters = rebuilds and ddp.process_group.size() > 2
        for index, parameter in enumerate(self._reduced if self._order_matters else ()):
            self._hooks.append(parameter.register_hook(functools.partial(self._note, index)))

    def _note(self, index: int, _gradient: object) -> None:
        self._order.setdefault(index)

    def end_first_step(self) -> None:
        while self._order and self._hooks:
            self._hooks.pop().remove()

    def parameters(self) -> list[torch.Tensor]:
        """Those that all ranks of the job hold alike."""
        is_whole_job = self._ddp.process_group.size() == torch.distributed.get_world_size()
        return self._parameters if is_whole_job and not getattr(self._ddp, "_comm_hooks", ()) else []

    def buffers(self) -> list[torch.Tensor]:
        """Those that the next forward pass takes from rank 0."""
        return list(self._ddp.modules_buffers) if self._ddp.broadcast_buffers else []

    def order(self) -> list[int]:
        return list(self._order)

    def restore_order(self, order: list[int]) -> None:
        """Takes DDP through a backward pass in that order. It is a collective."""
        if not self._order_matters or not order or len(order) != len(self._reduced):
            return
        self._order = dict.fromkeys(order)
        self.end_first_step()
        with torch.enable_grad():
            # Autograd runs the latest operation first.
            sums = [self._reduced[index].sum() for index in reversed(order)]
            self._ddp.reducer.prepare_for_forward()
            self._ddp.reducer.prepare_for_backward([])
            torch.autograd.backward(sums, [torch.zeros_like(each) for each in sums])
        for parameter in self._reduced:
            parameter.grad = None
