"""A torch.nn.Module as the engine's model or teacher."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .._errors import JobError
from . import batch_norm, bridge, hugging_face, seeding, trees
from .calling import Arguments, Signature
from .losses import ModelLoss, describe, loss_in

# Or not so that a hook would see it.
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, torch.jit.ScriptModule)


class Model:
    def __init__(self, module: Any) -> None:
        if not isinstance(module, nn.Module):
            raise JobError(f"it gives a {type(module).__name__}, and should give a torch.nn.Module")
        if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
            raise JobError(f"it is a {type(module).__name__}, and the engine does that work. Give its module")
        if any(not each.is_cpu and not each.is_meta for each in (*module.parameters(), *module.buffers())):
            module.cpu()  # The first samples are tried there.
        self._call: Any = module
        self.module: nn.Module = getattr(module, "_orig_mod", module)  # Inside torch.compile's wrapper.
        self._signature = Signature(self.module)
        self._tensors = dict(_state_of(self.module))
        kept = {id(each) for each in self._tensors.values()}
        self._buffers = [
            (f"{path}.{name}".lstrip("."), owner, name, each)
            for path, owner in self.module.named_modules()
            for name, each in owner.named_buffers(recurse=False)
            if id(each) in kept
        ]
        self._compile: Any = None
        self._loss = ModelLoss()
        self._has_convolutions = any(isinstance(each, nn.Conv2d) for each in self.module.modules())
        self._interleaves = self._has_convolutions
        self._loss_needs_training = False
        self._device = torch.device("cpu")
        self._undo: list[Callable[[], object]] = [functools.partial(self.module.train, self.module.training)]
        self._undo += [
            functools.partial(each.requires_grad_, each.requires_grad) for each in module.parameters()
        ]
        for each in self.module.modules():
            if isinstance(each, nn.RNNBase):  # It would move its weights out of the engine's buffer.
                vars(each)["flatten_parameters"] = lambda: None
                self._undo.append(functools.partial(vars(each).pop, "flatten_parameters"))

    def close(self) -> None:
        """Leaves the module as it came, but for its weights, which are given memory of their own."""
        for undo in self._undo:
            undo()
        for tensor in self._tensors.values():
            if tensor.untyped_storage().nbytes() > tensor.nbytes:
                tensor.data = tensor.detach().clone()

    def layout(self) -> dict[str, Any]:
        modules = dict(self.module.named_modules(remove_duplicate=False))
        first = next((each for each in modules.values() if list(each.parameters(recurse=False))), None)
        return {
            "modules": [
                {"path": path, "is_called": not isinstance(each, _NEVER_CALLED)}
                for path, each in modules.items()
            ],
            "tensors": [
                {
                    "path": name.rpartition(".")[0],
                    "name": name.rpartition(".")[2],
                    "is_parameter": isinstance(each, nn.Parameter),
                }
                for name, each in self._tensors.items()
            ],
            "has_statistics": any(
                isinstance(each, nn.modules.batchnorm._BatchNorm) for each in modules.values()
            ),
            "has_sync_batch_norm": any(isinstance(each, nn.SyncBatchNorm) for each in modules.values()),
            "takes_tokens": isinstance(first, nn.Embedding),
        }

    def tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(self._tensors.values())

    def train(self, on: bool) -> None:
        self.module.train(on)

    def place(self, device: str, channels_last: bool, is_sharded: bool) -> None:
        """The engine has moved what is in the state_dict. The trial passes are over."""
        self._device = torch.device(device)
        self._interleaves = self._interleaves and channels_last
        for buffer in self.module.buffers():
            buffer.data = buffer.to(device)
        bridge.objects[0].allow_compiling()
        if is_sharded and self.module._compiled_call_impl is not None:
            raise JobError(
                "with sharded parameters, give torch.compile(model) in place of calling model.compile()"
            )
        if is_sharded and self._call is not self.module:
            # One graph would need all its parameters at once, so each block is compiled instead.
            self._compile, self._call = self._call.dynamo_ctx, self.module

    def report(self, path: str, callback: int) -> None:
        def enter(_module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            if torch._C._are_functorch_transforms_active():
                raise JobError(
                    f"{path} is called under vmap or another of torch.func's transforms, where the engine "
                    "cannot follow. As a block or a loss's input, name a module around the transform"
                )
            given = arguments or tuple(keywords.values())[:1]
            bridge.call_engine(callback, given[0] if len(given) == 1 else given, leaving=False)

        def leave(_module: nn.Module, _arguments: object, output: Any) -> None:
            bridge.call_engine(callback, output, leaving=True)

        module = dict(self.module.named_modules(remove_duplicate=False)).get(path)
        if module is None or isinstance(module, _NEVER_CALLED):
            raise JobError(f"{path} is never called from Python; name a module that is")
        if self._compile and "forward" not in vars(module):
            vars(module)["forward"] = self._compile(module.forward)
            self._undo.append(functools.partial(vars(module).pop, "forward"))
        before = module.register_forward_pre_hook(
            bridge.outside_graphs(enter), prepend=True, with_kwargs=True
        )
        self._undo += [before.remove, module.register_forward_hook(bridge.outside_graphs(leave)).remove]

    def share_statistics(self, callback: int) -> None:
        batch_norm.share_statistics(callback)

    def own_loss(self) -> dict[str, int]:
        return {"handle": bridge.hold(self._loss)}

    def sidecar_files(self) -> dict[str, Any]:
        return hugging_face.sidecar_files(self.module)

    def classes(self) -> dict[str, list[str]]:
        return {"names": hugging_face.classes(self.module)}

    def forward(self, inputs: Any) -> tuple[Any]:
        return (self._run(inputs, self._signature.arguments),)

    def with_loss(self, inputs: Any, labels: Any) -> tuple[torch.Tensor, Any]:
        def run() -> Any:
            return self._run(inputs, lambda given: self._signature.with_labels(given, labels))

        with self._loss.studying([inputs, labels], (1,)):
            output = None if self._loss_needs_training and not self.module.training else run()
            if loss_in(output) is None and not self.module.training:
                self._loss_needs_training = True
                output = self._run_as_if_training(run)
        loss = loss_in(output)
        if loss is None:
            raise JobError(f"the model returns {describe(output)}, which holds no loss. Give the job a loss")
        return loss, output

    def adopt_buffers(self) -> None:
        """A module may give a buffer a new tensor, where the engine watches the old one."""
        for path, owner, name, watched in self._buffers:
            current = owner._buffers[name]
            if current is watched:
                continue
            if current is None or current.shape != watched.shape:
                raise JobError(f"the buffer {path} has changed its shape; register it with persistent=False")
            owner._buffers[name] = watched
            watched.detach().copy_(current.detach())

    def _run_as_if_training(self, run: Callable[[], Any]) -> Any:
        """A detector returns its losses only in training. BatchNorm and Dropout stay as they are."""
        layers = (nn.modules.batchnorm._NormBase, nn.MultiheadAttention)
        outer = [
            each for each in self.module.modules() if list(each.children()) and not isinstance(each, layers)
        ]
        for each in outer:
            each.training = True
        try:
            return run()
        finally:
            self.module.eval()

    def _run(self, inputs: Any, bind: Callable[[Any], Arguments]) -> Any:
        seeding.follow_torch()
        if self._device.type != "cpu" and trees.parts_of(inputs) is None and hasattr(inputs, "to"):
            inputs = inputs.to(self._device)  # Such as a graph, whose tensors the engine cannot see.
        layout = torch.channels_last if self._interleaves else torch.contiguous_format
        arguments, keywords = bind(
            trees.map_images(inputs, lambda each: each.contiguous(memory_format=layout))
        )
        try:
            return self._call(*arguments, **keywords)
        except RuntimeError as error:
            if not self._interleaves or "view size is not compatible" not in str(error):
                raise
        self._interleaves = False
        return self._run(inputs, bind)


def _state_of(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    own = {id(each) for each in (*module.parameters(), *module.buffers())}
    state = module.state_dict(keep_vars=True)
    listed = {id(each) for each in state.values()}
    state.update({name: each for name, each in module.named_parameters() if id(each) not in listed})
    owners: dict[int, tuple[str, torch.Tensor]] = {}
    for name, value in state.items():
        if id(value) not in own:
            raise JobError(f"{name} is in its state_dict, and is no parameter or buffer; make it one")
        if nn.parameter.is_lazy(value):
            raise JobError(f"{name} has no shape yet; call the model once where it is built")
        if value.is_meta or type(value.data) is not torch.Tensor:
            raise JobError(f"{name} is not a plain tensor with values; build the model on the CPU, unsharded")
        first, owner = owners.setdefault(value.data_ptr(), (name, value))
        if owner is not value and value.requires_grad and value.numel():
            raise JobError(f"{name} and {first} share their data; to tie them, assign one parameter to both")
        yield name, value
