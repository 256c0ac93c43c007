"""Where a rank is among its collectives, from PyTorch's flight recorder and from its stack."""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

# The modules whose own frames are on top only while a rank waits in C++ for others.
_WAITING_MODULES = (
    "torch.distributed.distributed_c10d",
    "torch.distributed.rendezvous",
    "torch.distributed.utils",
)
_MOST_BACKLOG = 8
_GLOO, _NCCL = "_dump_fr_trace_json", "_dump_nccl_trace_json"


def _recordings(with_entries: bool, backends: tuple[str, ...] = (_GLOO, _NCCL)) -> list[dict[str, Any]]:
    """One for each backend, as far as this PyTorch has them."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    dumps = (getattr(c10d, name, None) for name in backends)
    found = [json.loads(dump(with_entries, False)) for dump in dumps if dump]
    return found + _hooked_recordings(c10d, with_entries) if _NCCL in backends else found


def _hooked_recordings(c10d: Any, with_entries: bool) -> list[dict[str, Any]]:
    """From PyTorch 2.16 a hook records NCCL's collectives, under its backend's name. It records those of
    other backends too, but never sees them finish."""
    groups = list(getattr(_world(), "pg_flight_recorder_hooks", ()))
    if not groups or "backend" not in getattr(c10d, _GLOO).__doc__:
        return []
    names = {group._get_backend(device).name() for group in groups for device in group._device_types}
    found = [
        json.loads(getattr(c10d, _GLOO)(with_entries, False, name))
        for name in sorted(names)
        if "nccl" in name
    ]
    for recording in found:
        for status in recording.get("pg_status", {}).values():
            for key in ("last_enqueued_collective", "last_completed_collective"):
                status[key] = int(status[key]) + 1  # It counts from 0.
    return found


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def _members() -> dict[str, list[int]]:
    """The global ranks in each group but the default one, by the group's name."""
    names = dict(getattr(_world(), "pg_names", {}))
    ranks = dict(getattr(_world(), "pg_group_ranks", {}))
    return {name: sorted(ranks.get(group, ())) for group, name in names.items() if name != "0"}


def latest(failed: bool = False) -> list[dict[str, Any]]:
    """For each group, the oldest unfinished collective, or else the last.

    The recorder counts one that failed as finished, so the caller says whether the last of all has `failed`.
    """
    chosen: dict[str, dict[str, Any]] = {}
    for recording in _recordings(with_entries=True):
        for entry in recording.get("entries", ()):
            group = entry["process_group"][0]
            if not entry.get("is_p2p") and (group not in chosen or chosen[group]["retired"]):
                chosen[group] = entry
    if failed and chosen:
        max(chosen.values(), key=lambda entry: entry["time_created_ns"])["retired"] = False
    members = _members()
    return [
        {
            "group": group,
            "name": entry["profiling_name"].partition(":")[2].partition(" ")[0],
            "sequence": entry["collective_seq_id"],
            "inputs": ", ".join(
                f"{kind}{size}" for kind, size in zip(entry["input_dtypes"], entry["input_sizes"])
            ),
            "pending": not entry["retired"],
            "members": members.get(group, []),
            "label": _label(entry["process_group"][-1]),
            "seconds": (time.time_ns() - entry["time_created_ns"]) / 1e9,
        }
        for group, entry in chosen.items()
    ]


def _label(description: str) -> str:
    """A device mesh describes its groups as "mesh_tp"."""
    if description in ("default_pg", "undefined"):
        return ""
    return description[len("mesh_") :] if description.startswith("mesh_") else description


def _progress(backends: tuple[str, ...] = (_GLOO, _NCCL)) -> list[tuple[str, int, int]]:
    """Each group's id, and how many collectives it has issued and finished. Takes microseconds."""
    return [
        (group, int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
        for recording in _recordings(with_entries=False, backends=backends)
        for group, status in recording.get("pg_status", {}).items()
    ]


def issued() -> int:
    return sum(max(count, 0) for _, count, _ in _progress())


def counts() -> list[dict[str, Any]]:
    """A quick stand-in for latest(), which reads thousands of entries: only the default group's count."""
    counted = [issued for group, issued, _ in _progress() if group == "0"]
    group = getattr(_world(), "default_pg", None)
    if counted and group is not None and group.name() == "nccl":  # Its status also has sends' numbers.
        counted = [group._get_sequence_number_for_group()]
    return [{"group": "0", "sequence": issued, "pending": False} for issued in counted]


def blocks_on_peers(frame: FrameType | None) -> bool:
    if frame is None or "torch.distributed" not in sys.modules:
        return False
    if frame.f_globals.get("__name__") in _WAITING_MODULES:
        return True
    # Gloo records nothing of isend and irecv. A wait() with no frame of its own is a Work's or a Store's.
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
    return ".wait(" in line and "os.wait(" not in line


def _differ(progress: list[tuple[str, int, int]]) -> bool:
    """NCCL counts sends apart, so `issued` may be the smaller."""
    return any(issued > 0 and issued != finished for _, issued, finished in progress)


class _GlooThreads:
    """Gloo counts the collective that finished last, and a small one may overtake a large one. So its counts
    can differ with nothing in flight, and its threads are asked: an idle one waits with no timeout."""

    def __init__(self) -> None:
        self._groups: object = None
        self.calls: list[int] = []  # For each, a descriptor of its system call, if the kernel shows that.

    def find(self, groups: object) -> None:
        if groups == self._groups:
            return
        self._groups = groups
        while self.calls:
            os.close(self.calls.pop())
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm", "rb") as name:
                if name.read().startswith(b"pt_gloo_runloop"):
                    self.calls.append(os.open(f"/proc/self/task/{thread}/syscall", os.O_RDONLY))

    def are_busy(self) -> bool:
        for call in self.calls:
            try:
                if os.pread(call, 256, 0).split()[4:5] != [b"0x0"]:
                    return True
            except OSError:
                self._groups = None  # The thread has ended with its group.
        return False


_gloo_threads = _GlooThreads()


def _gloo_in_flight() -> bool:
    progress = _progress((_GLOO,))
    _gloo_threads.find([group for group, _, _ in progress])
    return _differ(progress) and (not _gloo_threads.calls or _gloo_threads.are_busy())


def in_flight() -> bool:
    """Takes microseconds, unlike latest()."""
    return _gloo_in_flight() or _differ(_progress((_NCCL,)))


class Backlog:
    """What a rank has issued and not yet seen finish. It needs no thread to block."""

    def __init__(self) -> None:
        self.on_gpu = False

    def refresh(self) -> None:
        """Notices new process groups, which a sample has no time for."""
        self.on_gpu = any(issued > 0 for _, issued, _ in _progress((_NCCL,)))
        _gloo_in_flight()

    def sample(self, steps: int) -> float:
        """1 or 0 under Gloo. Under NCCL it is in steps' worth of collectives.

        PyTorch learns of their ends only ten times a second, so nearly always one seems to be in flight.
        """
        if not self.on_gpu:
            return _gloo_threads.are_busy() if _gloo_threads.calls else _gloo_in_flight()
        progress = _progress((_NCCL,))
        issued = sum(max(count, 0) for _, count, _ in progress)
        unfinished = sum(max(count - max(finished, 0), 0) for _, count, finished in progress)
        return min(unfinished * max(steps, 1) / max(issued, 1), _MOST_BACKLOG)


def innermost(error: BaseException) -> FrameType | None:
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return trace.tb_frame if trace else None


def failed_in_collective(error: BaseException) -> bool:
    frame = innermost(error)
    if frame and frame.f_code.co_name in ("send", "recv", "monitored_barrier"):
        return False
    if frame and {"isend", "irecv", "batch_isend_irecv"} & set(frame.f_code.co_names):
        return False  # It failed in wait(), and it has messages to wait for.
    return any(word in str(error) for word in ("gloo/transport", "NCCL"))


def peer_of(frame: FrameType | None) -> int | None:
    """The global rank that a send() or a recv() in that frame names."""
    if frame is None or frame.f_globals.get("__name__") != _WAITING_MODULES[0]:
        return None
    name, given = {"send": "dst", "recv": "src"}.get(frame.f_code.co_name), frame.f_locals
    rank, in_group = given.get(name or ""), given.get(f"group_{name}")
    if rank is None and in_group is not None:
        group = given["group"]
        rank = in_group if group is None else frame.f_globals["get_global_rank"](group, in_group)
    return None if rank is None else int(rank)


def dialled_port(frame: FrameType | None) -> int:
    """The port on which the rank is trying to reach its launcher's store, or 0."""
    if frame is None or frame.f_code.co_name != "_create_c10d_store":
        return 0
    return int(frame.f_locals["port"]) if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else 0


class WaitClock:
    """Times one unbroken wait for other ranks."""

    def __init__(self) -> None:
        self._place: object = None
        self._since = 0.0

    def check(self, frame: FrameType | None) -> float:
        """How long the rank is known to have waited; 0 unless it was in this same wait at the last check."""
        progress = _progress()
        place: object = None
        if in_flight():
            place = progress
        elif frame is not None and blocks_on_peers(frame):
            place = (progress, frame)  # Holding the frame keeps a later call from passing for this one.
        now = time.monotonic()
        if place is None or place != self._place:
            self._place, self._since = place, now
        return now - self._since
