"""The worker's end of the launcher's state server. Its messages are in dtrain/common/kept_state.hpp."""

from __future__ import annotations

import json
import os
import select
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any

from ._errors import StateError
from ._objects import Snapshot
from ._overlap import Copied, Overlap
from ._parts import Draft, Memory
from ._ranks import Ranks

ADDRESS_VARIABLE = "DTRAIN_STATE"
_PROTOCOL = 2
# Of a forced commit. Ranks may be a round apart, and find once that their replicas differ.
_MOST_ROUNDS = 4


class Launcher:
    """Once the launcher has ended its side, as when another rank has died, nothing more is kept."""

    def __init__(self, folder: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)
        self._unread = b""
        self._is_open = True
        self._due: dict[str, Any] | None = None  # The round that awaits this rank's answer.
        self._kept = 0
        self._alike = True
        self._overlap = Overlap()
        self._memories: dict[str, dict[tuple[int, int], Memory]] = {"own": {}, "shared": {}}

        try:
            self._socket.connect("\0" + os.environ[ADDRESS_VARIABLE])
        except OSError as error:
            raise StateError(
                f"cannot reach the launcher to keep state: {error.strerror}. Run the worker in its "
                f"network namespace, or unset {ADDRESS_VARIABLE} to use the folder alone"
            ) from None
        self._send("open", protocol=_PROTOCOL, rank=int(os.environ["RANK"]), folder=folder)
        opened = self._receive("opened", None) or {
            "error": "the attempt ended before all ranks had made a State"
        }
        if opened["error"]:
            raise StateError(opened["error"])
        self._await_due(None)  # So the first step is never missed.
        self._last_answer = self._kept, time.perf_counter()
        self.parts: list[str] = opened["parts"]
        self.source: str = opened["source"]
        self.ranks = Ranks(
            int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), opened["local_rank"], opened["workers"]
        )

    def overlap_with(self, optimizers: Iterable[Any]) -> None:
        """From now on a commit's copy may last until the next step of one of these."""
        self._overlap.guard(optimizers)

    def commit(self, step: int, take: Callable[[bool], Snapshot]) -> None:
        due = self._await_due(0)
        if due is None or step < due["step"]:
            return
        if step == due["step"]:
            return self._offer(step, take, at_once=False)
        self._send("missed", step=step, step_seconds=self._step_seconds(step))
        self._answered(step)

    def force(self, step: int, take: Callable[[bool], Snapshot], patience: float | None) -> None:
        for rounds in range(_MOST_ROUNDS + 1):
            due = self._await_due(patience)
            if due is None or due["kept"] >= step or (rounds and due["refused"]) or rounds == _MOST_ROUNDS:
                break
            self._offer(step, take, at_once=True)

    def finish(self, step: int, take: Callable[[bool], Snapshot]) -> None:
        """The last commit, which waits for no other rank."""
        self._overlap.wait()
        self._await_due(0)
        if self._is_open and step > self._kept:
            self._offer(step, take, at_once=True, final=True)

    def _offer(self, step: int, take: Callable[[bool], Snapshot], at_once: bool, final: bool = False) -> None:
        step_seconds, start = self._step_seconds(step), time.perf_counter()
        snapshot = take(self._alike)
        sizes = {"own_bytes": snapshot.own.size, "shared_bytes": snapshot.shared.size}
        drafts = {"own": snapshot.own, "shared": snapshot.shared}
        preparing = time.perf_counter() - start
        self._send("offer", step=step, step_seconds=step_seconds, final=final, **sizes)
        buffers = self._receive("buffers", None)
        if buffers and buffers["own"]:
            known = [*self._memories["own"].values(), *self._memories["shared"].values()]
            memories = [self._map(kind, buffers[kind], draft) for kind, draft in drafts.items()]
            if any(each not in known for each in memories):  # That is rare, so its cost is left out.
                start = time.perf_counter() - preparing

            def tell(copied: Copied) -> None:
                self._send("copied", exempt=snapshot.exempt, **copied._asdict())

            self._overlap.copy(list(zip(drafts.values(), memories)), snapshot.digest, start, at_once, tell)
        self._answered(step)

    def _map(self, kind: str, path: str, draft: Draft) -> Memory:
        """The launcher gives out two buffers in turn, so the last two stay mapped."""
        memories, status = self._memories[kind], os.stat(path)
        identity = status.st_dev, status.st_ino
        memory = memories.pop(identity, None)
        if memory is None:
            if len(memories) == 2:
                memories.pop(next(iter(memories))).close()
            memory = Memory(path)
            if draft.gpu:
                memory.pin(draft.gpu)
        memories[identity] = memory
        return memory

    def _step_seconds(self, step: int) -> float:
        if step <= self._last_answer[0]:
            return 0
        return (time.perf_counter() - self._last_answer[1]) / (step - self._last_answer[0])

    def _answered(self, step: int) -> None:
        self._due = None
        self._last_answer = step, time.perf_counter()

    def _await_due(self, seconds: float | None) -> dict[str, Any] | None:
        if self._due is None:
            self._due = self._receive("due", seconds)
        if self._due is not None:
            self._kept, self._alike = self._due["kept"], self._due["alike"]
            self._overlap.changing.update(self._due["changed"])
        return self._due

    def _send(self, kind: str, **fields: object) -> None:
        try:
            self._socket.sendall(json.dumps({"type": kind, **fields}).encode() + b"\n", socket.MSG_NOSIGNAL)
        except OSError:
            return  # Reading will show it, after any last words.

    def _receive(self, kind: str, seconds: float | None) -> dict[str, Any] | None:
        """The next message of that kind. None if it has not come in time, or never will."""
        while True:
            while b"\n" not in self._unread:
                if not self._is_open or not self._poll.poll(None if seconds is None else seconds * 1000):
                    return None
                try:
                    more = self._socket.recv(65536)
                except ConnectionError:
                    more = b""
                self._is_open = bool(more)
                self._unread += more
            line, _, self._unread = self._unread.partition(b"\n")
            message: dict[str, Any] = json.loads(line)
            if message["type"] == kind:
                return message
