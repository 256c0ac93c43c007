"""Reports how a worker fails, and answers the launcher's questions while it runs."""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType, TracebackType
    from typing import Any, NoReturn

    from .channel import Channel
    from .collectives import WaitClock
    from .passes import PassWatch
    from .sampler import Sampler
    from .steps import StepCounter
    from .threads import ForkStacks

# SIGURG is ignored by default, so one that comes after the handler has gone does no harm.
_STACK_SIGNAL = 23
_MOST_TEXT = 64 * 1024
# Fewer may be a start's, as DDP's broadcasts are.
_COLLECTIVES_OF_PROGRESS = 10


class Reporter:
    def __init__(self, channel: Channel, check_interval: float, may_restart: bool) -> None:
        self._may_restart = may_restart
        self._channel = channel
        self._check_interval = check_interval
        self._main_thread = _thread.get_ident()
        self._reported: BaseException | None = None
        self._has_torch = False
        self._done = 0, 0  # Steps and collectives, at the last check.
        self._handled = ""
        self._failed_exit: SystemExit | None = None
        self._thread_error: dict[str, str] | None = None
        self._forks: ForkStacks | None = None
        self._sampler: Sampler | None = None
        # Held while calling into torch, which a thread must not be doing as the interpreter shuts down.
        self._in_torch = _thread.allocate_lock()

        self._next_hook = sys.excepthook
        sys.excepthook = self._on_uncaught
        self._next_exit = sys.exit
        sys.exit = self._exit
        atexit.register(self._on_exit)
        os.register_at_fork(after_in_child=self._leave_child)
        self._handles_crashes = not faulthandler.is_enabled()
        if self._handles_crashes:
            faulthandler.enable(channel.fileno())
        faulthandler.register(_STACK_SIGNAL, channel.fileno())
        self._greet(answers=False, thread=0)

    def watch_torch(self, on_first_step: Callable[[], None]) -> StepCounter | None:
        """Starts the thread that answers. Until torch is loaded, a signal can show all there is."""
        import json  # noqa: F401 (imported here, so that the thread never holds the import lock at a fork)
        import select  # noqa: F401
        import threading
        import traceback  # noqa: F401

        from . import passes, sampler, steps, threads

        if not self._channel.in_worker():
            return None
        self._has_torch = True
        self._forks = threads.ForkStacks(_STACK_SIGNAL)
        threads.on_thread_error(self._on_thread_error)
        # These run before threads are joined and before atexit's, so ahead of any slow exit handler.
        getattr(threading, "_register_atexit", lambda hook: None)(self._before_threads_end)

        def on_first() -> None:
            on_first_step()
            self._report_figures()  # The launcher's answer starts the sampling.

        counter = steps.StepCounter(on_first)
        self._sampler = sampler.Sampler(self._channel, counter, self._forks, self._main_thread)
        _thread.start_new_thread(self._serve, (counter, self._sampler, passes.PassWatch()))
        return counter

    def _report_figures(self) -> None:
        if self._sampler:
            self._sampler.report()

    def _greet(self, answers: bool, thread: int) -> None:
        fields = f'"answers":{str(answers).lower()},"stack_signal":{_STACK_SIGNAL},"stack_thread":{thread}'
        self._channel.send_line('{"type":"hello",' + fields + "}")

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        try:
            # Programs also call the hook just to print an exception that they have caught.
            if _thread.get_ident() == self._main_thread and not _script_is_running():
                self._report_last_exception(error)
        finally:
            self._next_hook(kind, error, trace)

    def _exit(self, status: str | int | None = None) -> NoReturn:
        """Stands in for sys.exit, to see the exception that a handler is turning into an exit code."""
        self._handled = ""
        if isinstance(sys.exc_info()[1], Exception) and status != 0 and status is not None:
            import traceback

            self._handled = traceback.format_exc()
        try:
            self._next_exit(status)
        except SystemExit as error:
            self._failed_exit = error if error.code and _thread.get_ident() == self._main_thread else None
            raise

    def _on_thread_error(self, error: BaseException) -> None:
        self._thread_error = _describe(error, error.__traceback__)

    def _before_threads_end(self) -> None:
        from .threads import holds_up_exit

        self._report_last_exception()
        error, self._failed_exit = self._failed_exit, None
        if (
            error
            and self._reported is None
            and self._channel.in_worker()
            and _ended_script(error)
            and holds_up_exit()
        ):
            self._reported = error
            self._send_sample(stack=False, history=True)
            self._channel.send("exception", held_up=True, **_describe(error, error.__traceback__))

    def _report_last_exception(self, expected: BaseException | None = None) -> None:
        error = getattr(sys, "last_value", None)
        if error is None or error is self._reported or sys.flags.inspect or expected not in (None, error):
            return
        trace = getattr(sys, "last_traceback", None)
        # Without our hook's word for it, only an exception that left the main script is known to be fatal.
        if expected is None and not (trace and trace.tb_frame.f_back is None and _is_main(trace.tb_frame)):
            return
        self._reported = error
        try:
            self._send_exception(error, trace)
        except Exception:
            return

    def _send_exception(self, error: BaseException, trace: TracebackType | None) -> None:
        if not self._channel.in_worker():
            return
        self._send_sample(stack=False, history=True, error=error)
        # The engine knows more of its own errors, such as that no restart can mend them.
        self._channel.send("exception", **{**_describe(error, trace), **vars(error).get("dtrain_report", {})})

    def _on_exit(self) -> None:
        if not self._channel.in_worker():
            return
        self._report_figures()
        self._report_last_exception()
        if self._reported is None and self._handled:
            self._channel.send("sample", handled=_clean(self._handled[-_MOST_TEXT:]))
        elif self._reported is None:
            self._send_sample(stack=False, history=False)
        self._in_torch.acquire(timeout=1)
        if self._may_restart and any(
            word in str(self._reported) for word in ("gloo/transport", "ncclRemoteError")
        ):
            _exit_at_once()

    def _leave_child(self) -> None:
        if self._channel.fileno() < 0:
            return
        faulthandler.unregister(_STACK_SIGNAL)
        if self._forks:
            self._forks.enter_fork()
        if self._handles_crashes:
            faulthandler.disable()
        self._channel.close()

    def _send_sample(self, stack: bool, history: bool, error: BaseException | None = None) -> None:
        if not self._has_torch or not self._in_torch.acquire(timeout=1):
            return
        import traceback

        from . import collectives

        try:
            if stack and self._reported is not None:
                return  # A late answer must not replace the sample that came with the exception.
            frame = sys._current_frames().get(self._main_thread) if stack else None
            failed = error is not None and collectives.failed_in_collective(error)
            latest = collectives.latest(failed) if history else collectives.counts()
            handling = _being_handled(self._main_thread) if stack else getattr(error, "__context__", None)
            self._channel.send(
                "sample",
                stack=_clean("".join(traceback.format_stack(frame))[-_MOST_TEXT:]) if frame else "",
                waiting=stack and (collectives.blocks_on_peers(frame) or collectives.in_flight()),
                collectives=latest,
                peer=collectives.peer_of(frame if error is None else collectives.innermost(error)),
                thread_error=self._thread_error,
                loader_stack=_clean(self._forks.of_loader(frame)) if self._forks else "",
                store_port=collectives.dialled_port(frame),
                handling=None if handling is None else _describe(handling, handling.__traceback__),
            )
        except Exception:
            return
        finally:
            self._in_torch.release()

    def _serve(self, steps: StepCounter, sampler: Sampler, passes: PassWatch) -> None:
        import select

        from .collectives import WaitClock

        self._greet(answers=True, thread=getattr(_thread, "get_native_id", int)())
        clock, next_check = WaitClock(), time.monotonic() + self._check_interval
        try:
            poll = select.poll()
            poll.register(self._channel, select.POLLIN)
            while True:
                seconds = max(0, min(next_check, sampler.due) - time.monotonic())
                if self._channel.has_unread() or poll.poll(seconds * 1000):
                    self._obey(self._channel.receive(), sampler)
                    continue
                with self._in_torch:
                    sampler.act()
                    if time.monotonic() >= next_check:
                        next_check = time.monotonic() + self._check_interval
                        self._check(steps, clock, passes)
        except Exception:
            return

    def _obey(self, message: dict[str, Any], sampler: Sampler) -> None:
        if message["type"] == "sample-request":
            self._send_sample(stack=True, history=True)
        elif message["type"] == "measure":
            sampler.measure(message["interval_seconds"])
        elif message["type"] == "profile-request":
            sampler.profile(message)

    def _check(self, steps: StepCounter, clock: WaitClock, passes: PassWatch) -> None:
        from .collectives import issued

        frame = sys._current_frames().get(self._main_thread)
        before, self._done = self._done, (steps.count, issued())
        has_begun = steps.count or self._done[1] >= _COLLECTIVES_OF_PROGRESS
        passes.listen(bool(has_begun) and self._done == before)
        if has_begun and (passes.has_seen_one(frame) or self._done != before):
            self._channel.send("active")
        seconds = clock.check(frame)
        if seconds:
            self._channel.send("waiting", seconds=seconds)


def _exit_at_once() -> NoReturn:
    """For a worker that has lost a peer and run its exit handlers, and that a restart waits for.

    Taking the interpreter apart takes most of a second once a framework is loaded.
    """
    import gc
    import io

    for each in gc.get_objects():
        if issubclass(type(each), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            try:  # noqa: SIM105
                each.flush()
            except Exception:
                pass
    os._exit(1)


def _describe(error: BaseException, trace: TracebackType | None) -> dict[str, str]:
    import traceback

    kind = type(error)
    name = kind.__qualname__
    if kind.__module__ not in ("builtins", "__main__"):
        name = f"{kind.__module__}.{name}"
    message = f"{name}: {error}" if str(error) else name
    text = "".join(traceback.format_exception(kind, error, trace))
    return {"message": _clean(message[:_MOST_TEXT]), "traceback": _clean(text[-_MOST_TEXT:])}


def _being_handled(thread: int) -> BaseException | None:
    """Python tells this of another thread from 3.10 on, and until 3.12 as sys.exc_info() does."""
    by_thread: dict[int, object] = getattr(sys, "_current_exceptions", dict)()
    found = by_thread.get(thread)
    error = found[1] if isinstance(found, tuple) else found
    return error if isinstance(error, Exception) else None


def _ended_script(error: BaseException) -> bool:
    """Had the script caught it, the outermost frame would have run on from where the exception reached it."""
    trace = error.__traceback__
    return trace is not None and trace.tb_frame.f_back is None and trace.tb_frame.f_lasti == trace.tb_lasti


def _script_is_running() -> bool:
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_name in ("<module>", "_run_module_as_main")


def _is_main(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in ("__main__", "runpy")


def _clean(text: str) -> str:
    """Lone surrogates, as in file names that are not UTF-8, have no place in JSON."""
    return text.encode(errors="backslashreplace").decode()
