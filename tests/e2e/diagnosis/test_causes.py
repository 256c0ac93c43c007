"""Causes that need more staging than a row of the matrix gives."""

import os
import signal
import subprocess

import pytest
from diagnosis.faults import WORKERS
from harness import DTRAIN, eventually, process_state

# As under torchrun, $$ in an argument stands for $.
SLEEPER = ["--no-python", "sh", "-c", "echo pid $$$$; exec sleep 600"]


def cause_of(box):
    return box.report()["attempts"][-1]["root_cause"]


def test_different_exceptions_at_once_are_each_shown(box):
    output = box.launch("--nproc-per-node", 2, WORKERS / "train.py", "two-exceptions", 1, status=1).stderr
    summary = output[output.index("job failed") :]
    assert "KeyError: 'learning_rate'" in summary
    assert "ValueError: corrupt shard 17" in summary


def test_a_victim_that_catches_its_error_is_still_a_victim(box):
    script = box.write(
        "careful.py",
        """
        import sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        try:
            if dist.get_rank() == 0:
                dist.all_reduce(torch.ones(1))
        except RuntimeError:
            sys.exit("training failed")
        """,
    )
    box.launch("--nproc-per-node", 2, script, status=1)
    assert (cause_of(box)["kind"], cause_of(box)["ranks"]) == ("early-exit", [1])


@pytest.mark.parametrize(("fault", "kind"), [("exception", "exception"), ("early-exit", "early-exit")])
def test_without_the_probe_the_output_is_evidence_enough(box, fault, kind):
    box.launch("--nproc-per-node", 2, "--no-probe", WORKERS / "train.py", fault, 1, status=1)
    assert (cause_of(box)["kind"], cause_of(box)["ranks"]) == (kind, [1])


def test_a_bus_error_comes_with_the_state_of_shared_memory(box):
    box.launch("--no-python", "sh", "-c", "kill -BUS $$$$", status=128 + signal.SIGBUS)
    assert any(line.startswith("/dev/shm holds") for line in cause_of(box)["evidence"])


def test_sigterm_that_reaches_a_worker_before_the_launcher_is_preemption(box):
    job = box.start("launch", "--nproc-per-node", 2, "--max-restarts", 3, *SLEEPER)
    worker = int(job.expect(r"pid (\d+)", 2)[0])
    os.kill(worker, signal.SIGTERM)
    eventually(lambda: process_state(worker) is None)
    job.signal(signal.SIGTERM)
    assert job.wait() == 143
    assert len(box.report()["attempts"]) == 1
    assert cause_of(box)["kind"] == "preempted"


@pytest.mark.parametrize(
    ("text", "mode", "words"),
    [("echo", 0o644, "executable"), ("#!/no/such/python\n", 0o755, "interpreter")],
)
def test_a_worker_that_cannot_start_is_not_retried(box, text, mode, words):
    box.write("worker", text).chmod(mode)
    result = box.launch("--max-restarts", 3, "--no-python", "./worker", status=None)
    assert result.returncode != 0
    assert words in result.stderr
    assert "starting attempt" not in result.stderr


def test_the_oom_killer_is_named_with_the_limit(box, memory_limit):
    script = "import os, signal\nhoard = b'x' * (1 << 30) if os.environ['RANK'] == '1' else signal.pause()"
    join = memory_limit(200)
    box.launch("--nproc-per-node", 3, box.write("hoard.py", script), status=137, **join)
    assert (cause_of(box)["kind"], cause_of(box)["ranks"]) == ("out-of-memory", [1])
    assert "200" in cause_of(box)["evidence"][0]
    box.launch("--no-python", "sh", "-c", "kill -KILL 0", status=137, **join)
    assert cause_of(box)["kind"] == "signal"


def test_the_oom_counter_tells_the_oom_killer_from_another_sigkill(box):
    """The kernel's counters are stood in for, in a mount namespace: this needs no root."""
    private = ["--map-root-user", "--mount"]
    if subprocess.run(["unshare", *private, "true"], capture_output=True).returncode != 0:
        pytest.skip("user namespaces are not allowed here")
    box.write("vmstat", "oom_kill 0\n")
    stage = 'mount -t tmpfs none /sys/fs/cgroup && mount --bind vmstat /proc/vmstat && exec "$@"'
    worker = ["--no-python", "sh", "-c", "echo oom_kill 1 > vmstat; kill -KILL $$$$"]
    box.run(*private, "sh", "-c", stage, "sh", DTRAIN, "launch", *worker, program="unshare", status=137)
    assert cause_of(box)["kind"] == "out-of-memory"
    assert [line.split()[:3] for line in cause_of(box)["evidence"][:2]] == [
        ["the", "memory", "limit"],
        ["the", "rank", "had"],
    ]


@pytest.mark.parametrize("leave", ["sys.exit(0)", "earlier(*error), os._exit(0)"])
def test_an_exception_that_a_hook_turns_into_exit_code_0_is_no_failure(box, leave):
    script = box.write(
        "done.py",
        f"""
        import os, sys
        earlier = sys.excepthook
        sys.excepthook = lambda *error: ({leave})
        raise StopIteration("the budget is spent")
        """,
    )
    box.launch(script)
    assert box.report()["outcome"] == "succeeded" and cause_of(box) is None
