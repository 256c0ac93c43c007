"""Writes and reads the parts of a commit: safetensors files, in memory that is mapped."""

from __future__ import annotations

import ctypes
import functools
import json
import mmap
from collections.abc import Iterable
from typing import Any

import torch

from ._errors import StateError

FORMAT = 1

_DTYPES = {
    "bool": "BOOL", "uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64", "int8": "I8",
    "int16": "I16", "int32": "I32", "int64": "I64", "float16": "F16", "bfloat16": "BF16", "float32": "F32",
    "float64": "F64", "complex64": "C64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
}  # fmt: skip
DTYPE_NAMES = {getattr(torch, ours): theirs for ours, theirs in _DTYPES.items() if hasattr(torch, ours)}
_NAMED_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_ALIGNMENT = 64

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def size_of(tensor: torch.Tensor) -> int:
    return int(tensor.numel() * tensor.element_size())


class Memory:
    """A file that is mapped for writing."""

    def __init__(self, path: str) -> None:
        with open(path, "r+b") as file:
            self.bytes = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
        if hasattr(mmap, "MADV_DONTFORK"):
            self.bytes.madvise(mmap.MADV_DONTFORK)  # Or a data loader's workers would keep it alive.
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.bytes))
        self._is_pinned = False

    def pin(self) -> None:
        self._is_pinned = int(torch.cuda.cudart().cudaHostRegister(self.address, len(self.bytes), 0)) == 0

    def close(self) -> None:
        if self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self.address)
        self.bytes.close()


@functools.lru_cache(maxsize=4)
def _lay_out(
    tensors: tuple[tuple[str, torch.Size, torch.dtype], ...],
) -> tuple[str, list[tuple[str, int, int]]]:
    """The header's entries, each with a comma before it, and each tensor's name, offset and size."""
    widths = {dtype: torch.empty(0, dtype=dtype).element_size() for dtype in {each[2] for each in tensors}}
    entries, places, end = [], [], 0
    # The widest types come first, which aligns them all without gaps.
    for name, shape, dtype in sorted(tensors, key=lambda each: -widths[each[2]]):
        begin, end = end, end + shape.numel() * widths[dtype]
        entry = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": (begin, end)}
        entries.append(f",{json.dumps(name)}:{to_json(entry)}")
        if end > begin:
            places.append((name, begin, end - begin))
    return "".join(entries), places


class Draft:
    """A part that is laid out, and whose tensors are still the script's own."""

    def __init__(self, tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> None:
        self.tensors = tensors
        entries, self._places = _lay_out(
            tuple((name, each.shape, each.dtype) for name, each in tensors.items())
        )
        metadata = {"format": "pt", "dtrain_format": str(FORMAT), **metadata}
        text = f'{{"__metadata__":{to_json(metadata)}{entries}}}'.encode()
        text += b" " * (-(len(text) + 8) % _ALIGNMENT)
        self._head = len(text).to_bytes(8, "little") + text
        self.size = len(self._head) + (sum(self._places[-1][1:]) if self._places else 0)
        self.uses_cuda = torch.cuda.is_initialized() and any(each.is_cuda for each in tensors.values())

    def write(self, memory: Memory) -> None:
        """On CUDA the copies go to a stream of their own, and have ended when this returns."""
        memory.bytes[: len(self._head)] = self._head
        stream = torch.cuda.Stream() if self.uses_cuda else None
        if stream:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.no_grad():
            self._copy(memory, stream)
        if stream:
            stream.synchronize()

    def _copy(self, memory: Memory, stream: Any) -> None:
        for name, begin, size in self._places:
            tensor, at = self.tensors[name], len(self._head) + begin
            if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
                ctypes.memmove(memory.address + at, tensor.data_ptr(), size)
                continue
            target = torch.frombuffer(memory.bytes, dtype=tensor.dtype, count=tensor.numel(), offset=at)
            if tensor.is_cuda:
                with torch.cuda.stream(stream):
                    target.view(tensor.shape).copy_(tensor, non_blocking=True)
            else:
                target.view(tensor.shape).copy_(tensor)


class Part:
    """A part to restore from. Its tensors are views of a file that will be reused: copy what must last."""

    def __init__(self, path: str, source: str) -> None:
        try:
            with open(path, "rb") as file:
                self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            self._start = 8 + int.from_bytes(self._bytes[:8], "little")
            self.entries: dict[str, Any] = json.loads(self._bytes[8 : self._start])
            self.metadata: dict[str, str] = self.entries.pop("__metadata__")
            found = int(self.metadata["dtrain_format"])
            end = max((entry["data_offsets"][1] for entry in self.entries.values()), default=0)
            if self._start + end > len(self._bytes):
                raise ValueError("it is cut short")
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            raise StateError(
                f"a file of {source} is damaged ({error}). Bring it back, or delete that folder"
            ) from None
        if found > FORMAT:
            raise StateError(
                f"{source} is in format {found}, and this dtrain reads up to {FORMAT}. Upgrade dtrain"
            )

    def tensor(self, name: str) -> torch.Tensor:
        entry = self.entries[name]
        dtype, (begin, end) = _NAMED_DTYPES[entry["dtype"]], entry["data_offsets"]
        if begin == end:
            return torch.empty(entry["shape"], dtype=dtype)
        data = torch.frombuffer(self._bytes, dtype=torch.uint8, count=end - begin, offset=self._start + begin)
        return data.view(dtype).view(entry["shape"])


def have_same_bits(tensors: Iterable[torch.Tensor]) -> bool:
    first, *others = (tensor.reshape(-1).view(torch.uint8) for tensor in tensors)
    return all(torch.equal(first, other) for other in others)
