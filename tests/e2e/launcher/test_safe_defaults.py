"""Who gets a signal, who gets into the store, and what a full disk costs."""

import json
import os
import signal
import socket
import struct
import subprocess

import pytest
from harness import DTRAIN, eventually, free_port
from nodes import IDLER

LOADING = """
    import os, signal, sys, time, torch
    def save(*_):
        os.write(1, f"saved by {os.getpid()}\\n".encode())
        global saved
        saved = True
    if __name__ == "__main__":
        saved = False
        signal.signal(signal.SIGUSR1, save)
        batches = iter(torch.utils.data.DataLoader(range(1000), num_workers=2, multiprocessing_context=sys.argv[1]))
        next(batches), next(batches)
        print("rank is", os.getpid())
        while not saved:
            time.sleep(0.01)
        print("loaded", len(list(batches)))
"""


@pytest.mark.parametrize(
    ("context", "command"),
    [
        ("fork", ["train.py"]),
        ("spawn", ["train.py"]),
        ("fork", ["run.py"]),
        ("fork", ["--no-python", "./run.sh"]),
        ("fork", ["--no-probe", "--no-python", "./run.sh"]),
    ],
)
def test_sigusr1_reaches_the_rank_and_neither_its_loaders_nor_its_wrapper(box, context, command):
    box.write("train.py", LOADING)
    box.write("run.sh", '#!/bin/bash\npython -u train.py "$@"\necho wrapper ends')
    box.write(
        "run.py",
        "import subprocess, sys\nsubprocess.run([sys.executable, '-u', 'train.py', *sys.argv[1:]], check=True)",
    )
    job = box.start("launch", *command, context)
    rank = job.expect(r"rank is (\d+)")
    job.signal(signal.SIGUSR1)
    assert job.wait() == 0
    assert job.expect(r"saved by (\d+)") == rank and job.expect("loaded 998")


@pytest.mark.parametrize("program", [["wait.py"], ["--no-python", "sh", "-c", "python -u wait.py; exit $?"]])
def test_a_rank_that_a_passed_signal_kills_is_told_why(box, program):
    box.write("wait.py", "import time\nprint('waiting')\ntime.sleep(1000)")
    job = box.start("launch", *program)
    job.expect("^waiting")
    job.signal(signal.SIGUSR1)
    assert job.wait() == 128 + signal.SIGUSR1
    cause = box.report()["attempts"][0]["root_cause"]
    assert "no handler" in cause["hint"] and "the launcher got SIGUSR1 and passed it on" in cause["evidence"]


def ask_store(port, request, user, wait=True):
    """Sends a request as that user, and returns the first eight bytes of the answer."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setuid(user)
            with socket.create_connection(("127.0.0.1", port)) as store:
                store.sendall(struct.pack("<BI", 0, 0x3C85F7CE) + request)
                os.write(writer, store.recv(8) if wait else b"")
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with os.fdopen(reader, "rb") as answer:
        return answer.read()


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to act as another user")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("flags", [[], ["--open-store"]])
def test_the_store_of_one_node_is_closed_to_other_users(box, flags):
    nobody, port, count_keys = 65534, free_port(), b"\x07"
    job = box.start("launch", *flags, "--master-port", port, "--no-python", box.write("idle.sh", IDLER))
    job.expect("^attempt")
    assert bool(ask_store(port, count_keys, nobody)) == bool(flags)

    # It has hung up by the time that the store looks, and the kernel shows such a socket as root's.
    job.signal(signal.SIGSTOP)
    ask_store(port, struct.pack("<BQ1sQ1s", 1, 1, b"k", 1, b"v"), nobody, wait=False)
    job.signal(signal.SIGCONT)
    if flags:
        eventually(lambda: ask_store(port, count_keys, 0) == struct.pack("<q", 1))
    else:
        assert [ask_store(port, count_keys, 0) for _ in range(2)] == [struct.pack("<q", 0)] * 2
        job.expect(f"the store refused a connection from user {nobody}. .* --open-store")


@pytest.mark.parametrize(("status", "outcome"), [(0, "succeeded"), (3, "failed")])
def test_a_job_that_ends_on_a_full_disk_is_listed_with_its_outcome(box, status, outcome):
    private = ["--map-root-user", "--mount"]
    if subprocess.run(["unshare", *private, "true"], capture_output=True).returncode != 0:
        pytest.skip("user namespaces are not allowed here")
    (box.folder / "state").mkdir()
    box.write(
        "fill.sh",
        f"#!/bin/sh\nuntil grep -qs pid state/*/runs/*/report.json; do :; done\ncat /dev/zero >state/full 2>&-\nexit {status}",
    )
    stage = (
        f"mount -t tmpfs -o size=1m none state && {DTRAIN} launch --no-python ./fill.sh; {DTRAIN} runs --json"
    )
    (run,) = json.loads(box.run(*private, "sh", "-c", stage, program="unshare", status=0).stdout)
    assert (run["outcome"], run["exit_code"]) == (outcome, status)


def test_what_is_written_after_the_exit_counts_against_the_runs_limit(box):
    os.mkfifo(box.folder / "gate")
    box.write("upload.sh", "#!/bin/sh\n(cat gate; head -c 5000000 /dev/zero; touch uploaded) &")
    box.launch("--no-python", "./upload.sh", env={"DTRAIN_RUN_OUTPUT_MB": 1})
    (box.folder / "gate").write_text("begun\n")
    eventually((box.folder / "uploaded").exists)
    (log,) = box.folder.glob("state/dtrain/runs/*/output/after-exit.log")
    assert log.read_bytes().startswith(b"begun\n") and log.stat().st_size <= 1 << 20
