"""Forked processes that run a function, so that loading data does not contend for the GIL.

Tensors go straight from their memory through a socket, so the size of /dev/shm does not matter.
"""

from __future__ import annotations

import contextlib
import ctypes
import io
import os
import pickle
import queue
import signal
import socket
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from .tracebacks import format_traceback
from .trees import memory_of

_PR_SET_PDEATHSIG = 1
_LENGTH_BYTES = 8
_BUFFER_BYTES = 4 << 20


class Processes:
    """Make it on a thread that lasts, before any other thread uses torch."""

    def __init__(self, function: Callable[..., Any], count: int, name: str) -> None:
        self._name = name
        self._children = [_fork(function) for _ in range(count)]
        self._idle: queue.SimpleQueue[tuple[int, socket.socket]] = queue.SimpleQueue()
        for child in self._children:
            self._idle.put(child)

    def call(self, *arguments: Any) -> Any:
        """From any thread. It raises what the function raised, with its traceback as `dtrain_traceback`."""
        pid, connection = child = self._idle.get()
        try:
            _send(connection, arguments)
            succeeded, result = _receive(connection)
        except (EOFError, ConnectionError):
            ending = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
            was_killed = ending is not None and ending.si_code != os.CLD_EXITED
            how = f"died of {signal.Signals(ending.si_status).name}" if ending and was_killed else "exited"
            raise RuntimeError(
                f"the process that loads {self._name} {how}, with the samples {arguments[0]}. To load them "
                "in the worker itself, set data.threads to 0"
            ) from None
        finally:
            self._idle.put(child)
        if not succeeded:
            raise result
        return result

    def close(self) -> None:
        for pid, connection in self._children:
            connection.close()
            with contextlib.suppress(OSError):  # The script may reap its children itself.
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
                # LLVM's OpenMP leaves this behind, and it can abort a later process of the same number.
                os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")


def _fork(function: Callable[..., Any]) -> tuple[int, socket.socket]:
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.settimeout(None)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore", DeprecationWarning
        )  # The threads that it warns of use no lock of ours.
        pid = os.fork()
    if pid == 0:
        ours.close()
        _serve(function, theirs)
    theirs.close()
    return pid, ours


def _serve(function: Callable[..., Any], connection: socket.socket) -> NoReturn:
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # These go to a whole process group, and the worker needs its batches until it has saved.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, signal.SIG_IGN)
        for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT):
            signal.signal(number, signal.SIG_DFL)  # The worker's handler would report a crash as its own.
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        while True:
            arguments = _receive(connection)
            try:
                _send(connection, (True, function(*arguments)))
            except BaseException as error:
                _send(connection, (False, _portable(error)))
    finally:
        os._exit(0)


def _portable(error: BaseException) -> BaseException:
    """A traceback cannot be pickled, and neither can some exceptions."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    vars(copy).update(dtrain_traceback=format_traceback(error), dtrain_place=vars(error).get("dtrain_place"))
    return copy


def _send(connection: socket.socket, value: Any) -> None:
    text = io.BytesIO()
    pickler = _Pickler(text)
    pickler.dump(value)
    connection.sendall(text.tell().to_bytes(_LENGTH_BYTES, "little") + text.getvalue())
    for tensor in pickler.tensors:
        connection.sendall(memory_of(tensor))


class _Pickler(pickle.Pickler):
    def __init__(self, text: io.BytesIO) -> None:
        super().__init__(text, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, torch.Tensor) or obj.layout != torch.strided:
            return None
        self.tensors.append(obj.as_subclass(torch.Tensor).contiguous())
        return tuple(obj.shape), obj.dtype


def _receive(connection: socket.socket) -> Any:
    length = bytearray(_LENGTH_BYTES)
    _fill(connection, memoryview(length))
    text = bytearray(int.from_bytes(length, "little"))
    _fill(connection, memoryview(text))
    return _Unpickler(io.BytesIO(text), connection).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, text: io.BytesIO, connection: socket.socket) -> None:
        super().__init__(text)
        self._connection = connection

    def persistent_load(self, pid: Any) -> torch.Tensor:
        tensor = torch.empty(pid[0], dtype=pid[1])
        _fill(self._connection, memory_of(tensor))
        return tensor


def _fill(connection: socket.socket, memory: memoryview) -> None:
    while memory.nbytes:
        count = connection.recv_into(memory, 0, socket.MSG_WAITALL)
        if not count:
            raise EOFError
        memory = memory[count:]
