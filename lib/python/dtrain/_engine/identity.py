"""What Python adds to a job's identity."""

from __future__ import annotations

import functools
import hashlib
import inspect
import os
import re
import site
import sys
import sysconfig
import tokenize
import uuid
from collections.abc import Mapping
from typing import Any

import torch

from .trees import PLAIN, memory_of

_DEPTH = 6
_SMALL_TENSOR = 1024
# Such names may differ between ranks and runs.
_INCIDENTAL = re.compile("^_|^training$|rank|world|device|pid|time|main|master", re.IGNORECASE)
_SAMPLED_ROWS = 256
_SAMPLED_NUMBERS = 4096


def checksum(text: str) -> str:
    return hashlib.sha1(text.encode(errors="replace")).hexdigest()[:16]


def sources() -> dict[str, str]:
    """Of the loaded modules that are not installed packages'."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    installed = tuple(os.path.realpath(each) + "/" for each in folders)
    found = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not file.endswith(".py") or file.startswith(installed):
            continue
        is_ours = name.partition(".")[0] in ("dtrain", "_dtrain_probe", "sitecustomize", "__mp_main__")
        # torch writes modules for itself in a temporary folder, and gives some a file that is not there.
        if is_ours or name.startswith(("torch.", "_remote_module")) or "-packages/" in file:
            continue
        if os.path.isfile(file) and not os.path.realpath(file).startswith(installed):
            with tokenize.open(file) as source:  # Line ends and a BOM do not count.
                found[f"python.source.{name}"] = checksum(source.read())
    return found


def script_arguments(call: int) -> dict[str, str]:
    """They may reach the job in ways that nothing shows. So may the script's earlier calls of fit()."""
    words = [each for each in sys.argv[1:] if not each.startswith(("--local-rank=", "--local_rank="))]
    words += [f"(call {call + 1} of fit)"] if call else []
    found = {"python.arguments": " ".join(words)} if words else {}
    if not os.path.isfile(getattr(sys.modules["__main__"], "__file__", "")):
        # The code of a notebook is in no file, so each call is taken to be a new job.
        code = str(sys.orig_argv) if sys.argv[0] == "-c" else uuid.uuid4().hex
        found["python.source.__main__"] = checksum(code)
    return found


def settings(value: Any) -> str:
    """Of what tells one model, loss or transform of a script from another: its plain attributes, and a
    function's code with the plain values that it sees."""
    return checksum(repr(_settings(value, _DEPTH)))


def _settings(value: Any, depth: int) -> Any:
    if isinstance(value, (*PLAIN, range)) or depth == 0:
        return value if isinstance(value, (*PLAIN, range)) and "/" not in str(value) else None
    if isinstance(value, torch.Tensor):
        is_setting = not isinstance(value, torch.nn.Parameter) and value.numel() <= _SMALL_TENSOR
        return value.tolist() if is_setting and not value.is_meta and not value.is_sparse else value.shape
    if isinstance(value, (list, tuple)):
        return [_settings(each, depth - 1) for each in value[:_SMALL_TENSOR]]
    if isinstance(value, functools.partial):
        return _settings([value.func, value.args, value.keywords], depth)
    if isinstance(value, torch.nn.Module):
        modules = value.modules() if depth > 1 else ()  # A layer may refer to the whole.
        return [(type(each).__qualname__, _named(_attributes(each), 2)) for each in modules]
    if inspect.isfunction(value):
        seen = inspect.getclosurevars(value)
        names = {
            **seen.nonlocals,
            **{key: each for key, each in seen.globals.items() if isinstance(each, PLAIN)},
        }
        code = value.__code__
        constants = [each for each in code.co_consts if isinstance(each, PLAIN)]
        return code.co_firstlineno, code.co_names, constants, _named({**names, "": value.__defaults__}, depth)
    if inspect.ismethod(value):
        return value.__name__, _settings(value.__self__, depth - 1)
    if isinstance(value, type) or inspect.ismodule(value):
        return value.__name__
    return _named(value if isinstance(value, dict) else getattr(value, "__dict__", {}), min(depth, 3))


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Tensors count by their shapes, since they may be random, but for the weights of a loss's classes."""
    held = {
        **vars(module),
        **dict(module.named_parameters(recurse=False)),
        **dict(module.named_buffers(recurse=False)),
    }
    is_loss = isinstance(module, torch.nn.modules.loss._Loss)
    return {
        name: each.shape if torch.is_tensor(each) and not is_loss else each for name, each in held.items()
    }


def _named(values: Mapping[Any, Any], depth: int) -> list[Any]:
    names = [each for each in values if isinstance(each, str) and not _INCIDENTAL.search(each)]
    return [(name, _settings(values[name], depth - 1)) for name in sorted(names)]


def contents(dataset: Any) -> str:
    """Of the tensors, arrays, tables and lists that a data set holds, wherever its files are."""
    digest = hashlib.sha1()
    _add(dataset, digest, set(), _DEPTH)
    return digest.hexdigest()[:16]


def _add(value: Any, digest: Any, seen: set[int], depth: int, root: str = "") -> None:
    if depth == 0 or isinstance(value, PLAIN) or id(value) in seen:
        return
    seen.add(id(value))
    package = type(value).__module__.partition(".")[0]
    if isinstance(value, torch.Tensor):
        _add_tensor(value, digest)
    elif package == "numpy" and hasattr(value, "tobytes"):
        _add_array(value, digest, root)
    elif package == "pandas" and hasattr(value, "to_numpy"):
        _add_array(value.to_numpy(), digest, root)
    elif package == "datasets" and hasattr(value, "with_format"):
        rows = list(range(0, len(value), len(value) // _SAMPLED_ROWS + 1))
        _add_text(value.with_format("arrow")[rows].to_pylist(), digest, root)
    elif isinstance(value, range) or (isinstance(value, (list, tuple)) and _is_plain(value)):
        _add_text(value, digest, root)
    else:
        attributes = getattr(value, "__dict__", {}) if hasattr(value, "__getitem__") else {}
        parts = (
            value
            if isinstance(value, (list, tuple))
            else (value if isinstance(value, Mapping) else attributes).values()
        )
        for part in parts:
            _add(part, digest, seen, depth - 1, str(attributes.get("root", root)))


def _add_array(array: Any, digest: Any, root: str) -> None:
    if array.dtype.hasobject:
        _add_text(array.tolist(), digest, root)
    elif getattr(array, "filename", None):  # Mapped, and perhaps vast.
        digest.update(array.flat[:: array.size // _SAMPLED_NUMBERS + 1].tobytes())
    else:
        digest.update(array.tobytes())


def _is_plain(value: Any) -> bool:
    """By its first item, at each level."""
    while isinstance(value, (list, tuple, dict)) and value:
        parts = list(value.values()) if isinstance(value, dict) else value
        if len(parts) <= 8:
            return all(_is_plain(each) for each in parts)
        value = parts[0]
    return isinstance(value, (*PLAIN, list, tuple, dict, os.PathLike))


def _add_text(value: Any, digest: Any, root: str = "") -> None:
    text = repr(value)
    if " at 0x" not in text:  # An address differs from run to run.
        digest.update((text.replace(root, "") if root else text).encode(errors="replace"))


def _add_tensor(tensor: torch.Tensor, digest: Any) -> None:
    if tensor.layout == torch.strided and tensor.numel():
        digest.update(memory_of(tensor.detach().cpu().contiguous()))
