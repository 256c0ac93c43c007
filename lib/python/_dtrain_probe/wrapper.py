"""Warm starts under a wrapper such as `bash run.sh` or `uv run`, which must not run early.

The launcher starts a *waiter*, which starts the spare under a *monitor*. At the restart the waiter becomes
the wrapper. The interpreter that the wrapper starts hands its place to the spare if it was started just as
that was, and stays as a *proxy*: it passes signals on, and ends as the spare does. All share the worker's
process group, so the launcher stops, suspends and kills them as one.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import os
import sys

from . import program

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from .channel import Channel

# The address at which a spare waits, for the wrapper's interpreters.
VARIABLE = "DTRAIN_HANDOVER"
_OURS = ("DTRAIN_CHANNEL", "DTRAIN_SPARE", VARIABLE, "_")
_PER_ATTEMPT = ("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE", "DTRAIN_ATTEMPT", "DTRAIN_CHANNEL")
_MOST_BYTES = 1 << 20
_MOST_FILES = 64
_FAULTS = (_signal.SIGSEGV, _signal.SIGBUS, _signal.SIGFPE, _signal.SIGILL, _signal.SIGABRT)
_PASSED_ON = set(range(1, 32)) - {_signal.SIGKILL, _signal.SIGSTOP, _signal.SIGCHLD, _signal.SIGURG, *_FAULTS}


def run_waiter(channel: Channel, recorded: dict[str, Any]) -> NoReturn:
    """The wrapper's path and arguments are this process's arguments."""
    import ast

    channel.close()
    environment = program.variables()
    reader, writer = os.pipe()
    if os.fork() == 0:
        os.close(reader)
        if os.fork() == 0:  # The wrapper must find no child that it has not started.
            _run_monitor(recorded, environment, writer)
        os._exit(0)
    os.close(writer)
    os.wait()
    with open(reader) as pipe:
        start = pipe.readline()
    if not start:
        os.kill(os.getpid(), _signal.SIGKILL)  # As the spare was, most likely.
    del environment["DTRAIN_SPARE"]
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores them.
        _signal.signal(number, _signal.SIG_DFL)
    os.execve(sys.argv[1], sys.argv[2:], {**environment, **ast.literal_eval(start)})


def _run_monitor(recorded: dict[str, Any], environment: dict[str, str], to_waiter: int) -> NoReturn:
    own, proxys = _socket.socketpair()
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _PASSED_ON)
    spare = os.fork()
    if spare == 0:
        try:
            _signal.pthread_sigmask(_signal.SIG_UNBLOCK, _PASSED_ON)
            for descriptor in (to_waiter, proxys.fileno()):
                os.set_inheritable(descriptor, True)
            variables = {**recorded["variables"], **{name: environment[name] for name in _PER_ATTEMPT}}
            variables.pop(VARIABLE, None)
            program.become(recorded, {**variables, "DTRAIN_SPARE": f"{to_waiter} {proxys.fileno()}"})
        finally:
            os._exit(1)

    ended = False

    def kill_with_proxy() -> None:
        try:  # noqa: SIM105
            own.recv(1)
        except OSError:
            pass
        if not ended:
            os.kill(spare, _signal.SIGKILL)

    try:
        os.close(to_waiter)
        proxys.close()
        _thread.start_new_thread(kill_with_proxy, ())
        os.waitid(os.P_PID, spare, os.WEXITED | os.WNOWAIT)
        ended = True
        own.send(b"%d" % os.waitpid(spare, 0)[1], _socket.MSG_NOSIGNAL)
    finally:
        os._exit(0)


class Handover:
    """The spare's side. Make it before anything is loaded. `descriptors` is the value of DTRAIN_SPARE."""

    def __init__(self, descriptors: str) -> None:
        self._to_waiter, self._to_monitor = map(int, descriptors.split())
        self._own = program.describe()
        _swap_oom_score("1000")

    def wait(self, channel: Channel, start: dict[str, str], obstacle: Callable[[set[str]], str]) -> None:
        """Starts the wrapper, and returns in the place of its interpreter. Or else this process exits."""
        import ast

        listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        listener.bind(f"\0{channel.address}-spare")
        listener.listen()
        listener.settimeout(0.1)
        os.write(self._to_waiter, ascii({**start, VARIABLE: f"{channel.address}-spare"}).encode() + b"\n")
        os.close(self._to_waiter)
        while True:
            peer = _accept(listener)
            request, files = _receive(peer)
            theirs = ast.literal_eval(request.decode() or "{}")
            if theirs.get("program") == self._own["program"]:
                break
            for descriptor in (*files, peer.detach()):  # Some other script of the wrapper's.
                os.close(descriptor)
        listener.close()
        changed = {name for name, _ in theirs["variables"].items() ^ self._own["variables"].items()} - {
            *_OURS
        }
        reason = (
            self._difference(theirs, changed - set(start))
            or obstacle(changed)
            or _install(files, theirs["files"])
        )
        if reason:
            channel.send("cold-start", reason=reason)
            peer.send(b"cold")
            os._exit(0)
        _send(peer, b"%d" % os.getpid(), [self._to_monitor])
        os.close(self._to_monitor)
        peer.close()
        _swap_oom_score(theirs["score"])
        for name in changed:
            os.environ.pop(name, None)
        os.environ.update((name, value) for name, value in theirs["variables"].items() if name in changed)

    def _difference(self, theirs: dict[str, Any], variables: set[str]) -> str:
        for name in sorted(variables):
            return f"the wrapper has given {name} another value. Set it in the script, below the imports"
        for what, value in self._own.items():
            if what != "variables" and theirs[what] != value:
                return f"the wrapper starts Python with other {what} than a spare has"
        return ""


def offer_place(address: str) -> bool:
    """Never returns if the spare takes it. Otherwise returns whether the spare was meant for this program."""
    peer = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _PASSED_ON)
    try:
        peer.connect("\0" + address)
        keeper = _parent_of(os.getsid(0))
        files = [each for each in map(int, os.listdir("/proc/self/fd")) if _is_inherited(each)]
        request = {**program.describe(), "files": files, "score": _swap_oom_score("")}
        _send(peer, ascii(request).encode(), files)
        answer, monitor = _receive(peer)
        if monitor:
            _run_proxy(int(answer), monitor[0], keeper)
        return answer == b"cold"
    except OSError:
        return False
    finally:
        peer.close()
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def _run_proxy(spare: int, monitor: int, keeper: int) -> NoReturn:
    def pass_signals_on() -> None:
        while True:
            received = _signal.sigwaitinfo(_PASSED_ON)
            if received.si_pid != keeper:  # Which has signalled the spare too.
                try:
                    os.kill(spare, received.si_signo)
                except OSError:
                    return

    _thread.start_new_thread(pass_signals_on, ())
    status = int(os.read(monitor, 16) or _signal.SIGKILL)
    if os.WIFSIGNALED(status):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        number = os.WTERMSIG(status)
        if number != _signal.SIGKILL:
            _signal.signal(number, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [number])
        _signal.pthread_kill(_thread.get_ident(), number)
    os._exit(os.WEXITSTATUS(status))


def _accept(listener: _socket.socket) -> _socket.socket:
    """From this user alone. It exits once the wrapper has."""
    while os.path.exists(f"/proc/{os.getsid(0)}"):
        try:
            peer = _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
        except _socket.timeout:
            continue
        peer.settimeout(None)
        if _numbers(peer.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12))[1] == os.geteuid():
            return peer
        peer.close()
    os._exit(0)


def _install(received: list[int], numbers: list[int]) -> str:
    """Gives the wrapper's open files their numbers here, or says why it cannot."""
    import fcntl

    moved = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, max(numbers) + 1) for each in received]
    for each in received:
        os.close(each)
    for number in numbers:
        if number > 2 and os.path.exists(f"/proc/self/fd/{number}"):
            return f"the wrapper passes descriptor {number}, which the spare uses. Choose one above 20"
    for each, number in zip(moved, numbers):
        os.dup2(each, number)
        os.close(each)
    stdout: Any = sys.stdout
    stdout.reconfigure(line_buffering=not stdout.write_through and os.isatty(1))
    return ""


def _send(peer: _socket.socket, message: bytes, files: list[int]) -> None:
    rights = b"".join(each.to_bytes(4, sys.byteorder) for each in files)
    peer.sendmsg([message], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, rights)], _socket.MSG_NOSIGNAL)


def _receive(peer: _socket.socket) -> tuple[bytes, list[int]]:
    message, rights, _, _ = peer.recvmsg(
        _MOST_BYTES, _socket.CMSG_SPACE(4 * _MOST_FILES), _socket.MSG_CMSG_CLOEXEC
    )
    return message, _numbers(rights[0][2]) if rights else []


def _numbers(data: bytes) -> list[int]:
    return memoryview(data).cast("i").tolist()


def _is_inherited(descriptor: int) -> bool:
    try:
        return os.get_inheritable(descriptor)
    except OSError:
        return False


def _parent_of(pid: int) -> int:
    with open(f"/proc/{pid}/stat", "rb") as file:
        return int(file.read().rpartition(b")")[2].split()[1])


def _swap_oom_score(score: str) -> str:
    with open("/proc/self/oom_score_adj", "r+") as file:
        before = file.read()
        if score:
            file.seek(0)
            file.write(score)
    return before
