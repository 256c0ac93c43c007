"""The probe's end of the worker channel, whose messages are in dtrain/common/channel.hpp."""

from __future__ import annotations

import _socket
import _thread
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Channel:
    def __init__(self, address: str) -> None:
        self.address = address
        self._socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        self._socket.settimeout(None)
        self._socket.connect("\0" + address)
        self._sending = _thread.RLock()
        self._unread = b""
        self._pid = os.getpid()

    def fileno(self) -> int:
        return self._socket.fileno()

    def in_worker(self) -> bool:
        """False in a forked child, such as a data loader."""
        return os.getpid() == self._pid

    def close(self) -> None:
        self._socket.close()

    def send(self, kind: str, **fields: object) -> None:
        import json

        self.send_line(json.dumps({"type": kind, **fields}))

    def send_line(self, line: str) -> None:
        if not self.in_worker():
            return
        with self._sending:
            try:  # noqa: SIM105 (contextlib is slow to import)
                # The first newline ends any stack text that a signal handler was in the middle of.
                self._socket.sendall(b"\n%s\n" % line.encode(), _socket.MSG_NOSIGNAL)
            except OSError:
                pass

    def has_unread(self) -> bool:
        return b"\n" in self._unread

    def receive(self) -> dict[str, Any]:
        """Blocks. Raises EOFError if the launcher has gone."""
        import json

        while not self.has_unread():
            more = self._socket.recv(65536)
            if not more:
                raise EOFError
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\n")
        message: dict[str, Any] = json.loads(line)
        return message
