"""The record of runs, and the commands that read it."""

import json
import os
import signal
import stat
import sys

import pytest
from harness import DTRAIN, eventually, process_state

SLEEPER = ("--no-python", "sh", "-c", "echo up $RANK $$$$; exec sleep 1000")


def recorded(box):
    return json.loads(box.run("runs", "--json", status=0).stdout)


def folder_of(box, run):
    return box.folder / "state/dtrain/runs" / run


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_runs_are_listed_newest_first_and_found_by_id_or_folder(box):
    box.launch("--no-python", "true")
    box.launch("--log-dir", "my logs", "--no-python", "sh", "-c", "echo why >&2; exit 5", status=5)
    failed, succeeded = recorded(box)
    assert [(run["outcome"], run["exit_code"]) for run in (failed, succeeded)] == [
        ("failed", 5),
        ("succeeded", 0),
    ]
    assert "exit code 5: why" in box.run("runs").stdout.splitlines()[1]
    for name in ([], [failed["run"]], [failed["folder"]], ["my logs"]):
        assert box.report(*name)["run"] == failed["run"]
    assert box.report(succeeded["run"])["outcome"] == "succeeded"
    assert "no run, folder or file named 'nope'" in box.run("inspect", "nope", status=1).stderr


def test_a_run_is_for_its_owner_and_holds_no_secret(box):
    secrets = {"DTRAIN_TOKEN": "hunter2", "API_KEY": "hunter2"}
    script = 'test -z "$DTRAIN_TOKEN" && exit 3'
    box.launch(
        "--report",
        "shared/copy.json",
        "--no-python",
        "sh",
        "-c",
        script,
        "--key=hunter2",
        env=secrets,
        status=3,
    )
    folder = folder_of(box, recorded(box)[0]["run"])
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not [path for path in folder.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert json.loads((box.folder / "shared/copy.json").read_text()) == box.report()


def test_status_and_stop(box):
    job = box.start("launch", "--nproc-per-node", 2, *SLEEPER)
    pids = {int(rank): int(pid) for rank, pid in job.expect(r"up (\d) (\d+)", 2)}
    eventually(lambda: {each["rank"]: each["pid"] for each in box.status()["workers"]} == pids)
    assert f"{pids[1]}  running" in box.run("status").stdout
    first = box.status()["run"]
    assert box.report()["outcome"] == "running"

    other = box.start("launch", *SLEEPER)
    other.expect("up")
    assert first in box.run("stop", status=2).stderr
    box.run("stop", first, status=0)
    assert job.wait() == 143
    assert box.report(first)["outcome"] == "stopped"
    assert box.report(first)["attempts"][0]["root_cause"] is None
    assert "has ended" in box.run("status", first, status=1).stderr
    assert box.status()["state"] == "running"


def test_a_live_run_grows_older_and_a_suspended_one_says_so(box):
    job = box.start("launch", *SLEEPER)
    job.expect("up")
    job.signal(signal.SIGSTOP)
    eventually(lambda: process_state(job.pid) == "T")
    assert box.report()["seconds"] < box.report()["seconds"]
    assert f"kill -CONT {job.pid}" in box.run("status", status=1).stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root to act as another user")
def test_another_user_cannot_use_the_control_socket_even_if_its_mode_allows(box):
    box.start("launch", *SLEEPER).expect("up")
    folder = folder_of(box, box.status()["run"])
    for path in (folder, folder / "control"):
        path.chmod(0o777)
    client = """if True:
        import os, socket
        os.setuid(65534)
        with socket.socket(socket.AF_UNIX) as control:
            control.connect("control")
            try:
                control.sendall(b'{"type": "stop"}\\n')
                assert control.recv(1) == b""
            except ConnectionError:
                pass
    """
    box.run("-c", client, program=sys.executable, cwd=folder, status=0)
    assert box.status()["state"] == "running"


def test_logs_keep_each_rank_and_attempt_and_can_be_followed(box):
    os.mkfifo(box.folder / "gate")
    script = 'echo "hello $RANK"; [ $RANK = 0 ] || exit $(cat gate)'
    job = box.start("launch", "--nproc-per-node", 2, "--max-restarts", 1, "--no-python", "sh", "-c", script)
    job.expect("hello", 2)
    follower = box.start("logs", "-f", "--rank", 1)
    for count, code in ((1, "1"), (2, "0")):
        follower.expect("hello 1", count)
        (box.folder / "gate").write_text(code)
    assert (job.wait(), follower.wait()) == (0, 0)
    assert follower.output == "hello 1\n--- dtrain: attempt 2 ---\nhello 1\n"
    assert box.run("logs").stdout.count("[rank 0] hello 0\n") == 2
    assert "no output of rank 7" in box.run("logs", "--rank", 7, status=1).stderr


def test_kept_output_is_bounded_but_the_users_files_are_whole(box):
    limits = {"DTRAIN_RUN_OUTPUT_MB": 1, "TMPDIR": box.folder}
    whole = "".join(f"{number}\n" for number in range(1, 900_001))
    box.launch("-r", 1, "--nproc-per-node", 2, "--no-python", "seq", 900_000, env=limits)
    assert size_of(folder_of(box, recorded(box)[0]["run"]) / "output") <= 2**20
    kept = box.run("logs", "--rank", 1).stdout
    head, tail = kept.split("--- dtrain: output was cut here; --log-dir keeps all of it ---\n")
    assert whole.startswith(head) and whole.endswith("\n" + tail) and min(len(head), len(tail)) > 100_000
    assert [path.read_text() == whole for path in box.folder.glob("torchelastic_*/*/*/*/stdout.log")] == [
        True
    ] * 2

    box.launch("--log-dir", "logs", "-r", 1, "--no-python", "seq", 900_000, env=limits)
    assert box.run("logs", "--rank", 0).stdout == whole


def test_pruning_spares_live_runs_and_what_is_not_ours(box):
    noisy = ("--local-ranks-filter", 9, "--no-python", "sh", "-c")
    live = box.start("launch", *noisy, "seq 200000; touch written; exec sleep 1000")
    eventually((box.folder / "written").exists)
    box.launch("--log-dir", "logs", *noisy, "seq 200000")
    for _ in range(3):
        box.launch(*noisy, "seq 200000")
    finished, abandoned, elsewhere, users, here = (folder_of(box, run["run"]) for run in recorded(box))
    for folder, changes in (
        (elsewhere, {"host": "gpu-02", "boot": "other"}),
        (abandoned, {"start_ticks": 1}),
    ):
        (folder / "live").touch()
        (folder / "launcher.json").write_text(
            json.dumps(json.loads((folder / "launcher.json").read_text()) | changes)
        )
    (finished.parent / "notes.txt").touch()

    box.launch(*noisy, "seq 200000", env={"DTRAIN_STATE_MB": 1})
    assert [folder.exists() for folder in (finished, abandoned, elsewhere, users, here)] == [
        False,
        False,
        True,
        True,
        True,
    ]
    assert (finished.parent / "notes.txt").exists() and len(recorded(box)) == 4
    assert "is on gpu-02" in box.run("status", elsewhere.name, status=1).stderr
    live.signal(signal.SIGINT)
    assert live.wait() == 130


def test_the_number_of_runs_is_bounded(box):
    box.launch("--log-dir", "logs", "--no-python", "echo", "precious")
    box.run(
        "-c",
        f"for n in $(seq 230); do {DTRAIN} launch --no-python true || exit; done",
        program="sh",
        status=0,
    )
    assert 200 <= len(recorded(box)) <= 221
    assert box.run("logs", "logs").stdout == "[rank 0] precious\n"
