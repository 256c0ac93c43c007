"""Signals, descendants and ports, with real processes."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import DTRAIN, SANITIZED, alive, eventually, free_port, process_state

# Each worker leaves a grandchild in a session of its own that ignores SIGTERM. Rank 1 exits on SIGUSR2.
BREEDER = """
    import os, signal, sys, time
    signal.signal(signal.SIGUSR2, lambda *_: os.environ["RANK"] == "1" and os._exit(int(sys.argv[1])))
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os.write(1, b"stray %d\\n" % os.getpid())  # One write, since the worker shares the pipe.
            while True:
                time.sleep(0.05)
        os._exit(0)
    os.write(1, b"worker %d\\n" % os.getpid())
    while True:
        time.sleep(0.05)
"""

STUBBORN = """
    import os, signal, time
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda number, _: os.write(1, f"got {signal.Signals(number).name}\\n".encode()))
    print("worker", os.getpid())
    while True:
        time.sleep(0.05)
"""


def start(box, script, *flags, arguments=(), **options):
    job = box.start(
        "launch", "--nproc-per-node", 2, *flags, box.write("worker.py", script), *arguments, **options
    )
    return job, [int(pid) for pid in job.expect(r"^worker (\d+)", 2)]


def start_breeders(box, *flags, **options):
    job, workers = start(box, BREEDER, *flags, arguments=[3], **options)
    return job, workers + [int(pid) for pid in job.expect(r"^stray (\d+)", 2)]


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGUSR2, 3), (signal.SIGTERM, 143), (signal.SIGINT, 130)]
)
def test_no_descendant_outlives_a_failed_or_stopped_job(box, number, status):
    job, pids = start_breeders(box)
    job.signal(number)
    assert job.wait() == status
    assert not any(map(alive, pids))


def test_an_attempts_descendants_are_gone_before_the_next_starts(box):
    job, pids = start_breeders(box, "--max-restarts", 1)
    job.signal(signal.SIGUSR2)
    job.expect("^worker", 3)
    assert not any(map(alive, pids))


@pytest.mark.parametrize("victim", ["launcher", "its group", "keeper"])
def test_no_descendant_outlives_sigkill(box, victim):
    job, pids = start_breeders(box, start_new_session=True)
    os.kill(
        {"launcher": job.pid, "its group": -job.pid, "keeper": parent_of(pids[0])}[victim], signal.SIGKILL
    )
    eventually(lambda: not any(map(alive, pids)))
    assert job.wait() in (-signal.SIGKILL, 137)
    assert box.report()["outcome"] == "failed"


def test_what_a_successful_job_leaves_is_named_and_may_go_on_writing(box):
    os.mkfifo(box.folder / "gate")
    box.write("upload.sh", "#!/bin/sh\nread line < gate\necho uploading\necho done > uploaded\n")
    result = box.launch("--no-python", "sh", "-c", "./upload.sh & echo $!")
    assert f"upload.sh ./upload.sh (pid {int(result.stdout)}) is still running" in result.stderr
    (box.folder / "gate").write_text("go\n")
    eventually((box.folder / "uploaded").exists)
    late = next(box.folder.glob("state/dtrain/runs/*/output/after-exit.log"))
    eventually(lambda: late.read_text() == "uploading\n")


def freezer():
    """A frozen cgroup v1 holds a process even against SIGKILL."""
    folder = Path(f"/sys/fs/cgroup/freezer/dtrain-test-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError:
        pytest.skip("needs root and the cgroup v1 freezer")
    return folder


def test_a_process_that_cannot_be_killed_is_named(box):
    group = freezer()
    try:
        job, workers = start(box, STUBBORN, "--shutdown-timeout", 0)
        (group / "cgroup.procs").write_text(str(workers[0]))
        (group / "freezer.state").write_text("FROZEN")
        eventually(lambda: (group / "freezer.state").read_text() == "FROZEN\n")
        job.signal(signal.SIGTERM)
        assert job.wait() == 143
        job.expect(rf"cannot kill python\S* \(pid {workers[0]}\)")
    finally:
        (group / "freezer.state").write_text("THAWED")
        eventually(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_the_first_signal_asks_and_the_second_kills(box, number):
    job, workers = start(box, STUBBORN, "--shutdown-timeout", 1000, "--max-restarts", 3)
    job.signal(number)
    job.expect(f"got {number.name}", 2)
    assert all(map(alive, workers))
    job.signal(number)
    assert job.wait() == 128 + number
    report = box.report()
    assert (report["outcome"], len(report["attempts"])) == ("stopped", 1)
    cause = report["attempts"][0]["root_cause"]
    assert (cause and cause["kind"]) == ("preempted" if number == signal.SIGTERM else None)


@pytest.mark.parametrize("path", ["signal", "failure", "stop"])
def test_the_shutdown_timeout_applies_on_every_path(box, path):
    job, workers = start(
        box, STUBBORN, "--shutdown-timeout", 0.2, env={"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": 1000}
    )
    if path == "signal":
        job.signal(signal.SIGTERM)
    elif path == "failure":
        os.kill(workers[0], signal.SIGKILL)
    else:
        box.run("stop", status=0)
    assert job.wait() == (137 if path == "failure" else 143)
    job.expect("killing rank.*--shutdown-timeout")


def test_a_program_under_a_wrapper_may_save_with_the_store_up(box):
    script = """
        import os, signal, socket, struct, sys, time
        def save(*_):
            while os.getppid() == parent:  # The wrapper dies of the same signal.
                os.sched_yield()
            with open("gate") as gate, socket.create_connection(("127.0.0.1", os.environ["MASTER_PORT"])) as store:
                store.sendall(struct.pack("<BIBI", 0, 0x3C85F7CE, 13, 7))
                print("saved", store.recv(4)[0], gate.read())
            sys.exit(0)
        parent = os.getppid()
        signal.signal(signal.SIGTERM, save)
        print("ready")
        while True:
            time.sleep(0.05)
    """
    os.mkfifo(box.folder / "gate")
    job = box.start("launch", "--no-python", "sh", "-c", f"python -u {box.write('save.py', script)}; true")
    job.expect("ready")
    job.signal(signal.SIGTERM)
    eventually(lambda: box.status()["workers"][0]["state"] == "stopped")
    (box.folder / "gate").write_text("late")
    assert job.wait() == 143
    job.expect("saved 7 late")


def test_ctrl_c_does_not_wait_for_a_background_job_that_ignores_it(box):
    job = box.start(
        "launch", "--shutdown-timeout", 1000, "--no-python", "sh", "-c", "sleep 1000 & echo helper $!; wait"
    )
    helper = int(job.expect(r"helper (\d+)")[0])
    job.signal(signal.SIGINT)
    assert job.wait() == 130 and not alive(helper)


def test_a_culprits_exit_handlers_run_to_their_end(box):
    script = """
        import atexit, os, signal
        if os.environ["RANK"] == "0":
            print("worker", os.getpid())
            signal.pause()
        atexit.register(lambda: print("uploaded", open("gate").read()))
        open("begin").read()
        raise ValueError("bad shard")
    """
    for name in ("begin", "gate"):
        os.mkfifo(box.folder / name)
    job = box.start("launch", "--nproc-per-node", 2, box.write("worker.py", script))
    survivor = int(job.expect(r"worker (\d+)")[0])
    (box.folder / "begin").write_text("")
    job.expect("dtrain: rank 1 .*ValueError: bad shard")
    eventually(lambda: not alive(survivor))
    (box.folder / "gate").write_text("all")
    assert job.wait() == 1
    job.expect("uploaded all")


def test_user_signals_are_passed_on_and_the_job_goes_on(box):
    job, workers = start(box, STUBBORN)
    for name in ("SIGUSR1", "SIGUSR2"):
        job.signal(signal.Signals[name])
        job.expect(f"got {name}", 2)
    assert [(each["pid"] in workers, each["state"]) for each in box.status()["workers"]] == [
        (True, "running")
    ] * 2


def test_a_listed_user_signal_stops_the_job(box):
    job, _ = start(box, STUBBORN, "--signals-to-handle", "SIGUSR1,SIGNOPE", "--shutdown-timeout", 0.1)
    job.signal(signal.SIGUSR1)
    assert job.wait() == 128 + signal.SIGUSR1
    job.expect("'SIGNOPE' is not a signal")


def test_signals_ignored_at_start_stay_ignored(box):
    script = "import signal, time\nprint('ignored', signal.getsignal(1) == signal.SIG_IGN, signal.pthread_sigmask(0, []))\n"
    script += (
        "signal.signal(signal.SIGUSR1, lambda *_: exit(0))\nprint('ready')\nwhile True: time.sleep(0.05)\n"
    )
    job = box.start(DTRAIN, "launch", box.write("worker.py", script), program="nohup")
    job.expect("ready")
    job.signal(signal.SIGHUP)
    assert box.status()["state"] == "running"
    job.signal(signal.SIGUSR1)
    assert job.wait() == 0
    job.expect(r"ignored True set\(\)")


def test_ctrl_z_suspends_the_workers_too(box):
    job, workers = start(box, STUBBORN, process_group=0)
    job.signal(signal.SIGTSTP)
    eventually(lambda: {process_state(pid) for pid in [job.pid, *workers]} == {"T"})
    job.signal(signal.SIGCONT)
    eventually(lambda: "T" not in {process_state(pid) for pid in [job.pid, *workers]})


def test_workers_keep_the_users_descriptor_limit_and_get_no_other_descriptor(box):
    inner = "ulimit -Sn; ls /proc/$$/fd"
    box.write("inner.sh", inner)
    outer = f"ulimit -Sn 100; exec 7</dev/null; exec {DTRAIN} launch --nproc-per-node 40 --local-ranks-filter 39 --no-python sh inner.sh"
    assert box.run("-c", outer, program="sh", status=0).stdout.split() == ["100", "0", "1", "10", "2"]


def test_two_jobs_on_one_host_never_meet(box):
    show = ("launch", "--no-python", "sh", "-c", "echo at $MASTER_ADDR $MASTER_PORT; exec sleep 1000")
    jobs = [box.start(*show) for _ in range(2)]
    places = {job.expect(r"at (\S+) (\d+)")[0] for job in jobs}
    assert len(places) == 2 and {address for address, _ in places} == {"127.0.0.1"}
    for _, port in places:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", port))


def test_a_named_address_is_served_as_well_as_loopback(box):
    dial = "import os, socket\nfor host in (os.environ['MASTER_ADDR'], '127.0.0.1'):\n"
    dial += "    print(socket.create_connection((host, os.environ['MASTER_PORT'])).getpeername()[0])"
    result = box.launch("--master-addr", "127.0.0.2", box.write("dial.py", dial))
    assert result.stdout.split() == ["127.0.0.2", "127.0.0.1"]


@pytest.mark.parametrize("flags", ["--master-port {}", "--rdzv-backend c10d --rdzv-endpoint localhost:{}"])
def test_a_taken_port_is_reported_with_its_holder(box, flags):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        result = box.launch(*flags.format(port).split(), "--no-python", "touch", "ran", status=2)
    assert f"port {port}" in result.stderr and f"(pid {os.getpid()})" in result.stderr
    assert not (box.folder / "ran").exists()


def test_a_second_job_does_not_join_the_first_by_accident(box):
    flags = (
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        f"localhost:{free_port()}",
        "--no-python",
        "sh",
        "-c",
    )
    first = box.start("launch", *flags, "echo up; exec sleep 1000")
    first.expect("up")
    assert f"(pid {first.pid})" in box.launch(*flags, "true", status=2).stderr


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["absent.py"], "cannot open absent.py: No such file"),
        (["--no-python", "absent"], "cannot run absent: it is not on PATH"),
        (["--no-python", "./plain"], "chmod +x"),
        (["--no-python", "./crlf.sh"], "the interpreter that its first line names does not exist"),
    ],
)
def test_a_program_that_cannot_start_gets_one_message_and_no_retry(box, words, phrase):
    box.write("plain", "true")
    (box.write("crlf.sh", "#!/bin/sh\n")).write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    result = box.launch("--nproc-per-node", 3, "--max-restarts", 5, *words, status=None)
    assert result.returncode != 0 and " ".join(result.stderr.split()).count(phrase) == 1
    assert [attempt["root_cause"]["kind"] for attempt in box.report()["attempts"]] == ["start-failed"]


@pytest.mark.skipif(SANITIZED, reason="TSan has a thread that wakes")
def test_an_idle_launcher_is_never_woken(box):
    def wakeups():
        tasks = Path(f"/proc/{job.pid}/task").glob("*/status")
        return [line for task in tasks for line in task.read_text().splitlines() if "ctxt_switches" in line]

    job, _ = start(box, STUBBORN)
    # Once its start-up is over, the counts stand still across a whole other job.
    other = [sys.executable, "-c", "import time; time.sleep(1.5)"]
    eventually(lambda: (wakeups(), subprocess.run(other, check=True))[0] == wakeups())
