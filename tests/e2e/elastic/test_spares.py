"""A warm start is a cold start, sooner."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from nodes import spares_of

REPORT = """
    import json, random, signal, threading, time
    import numpy
    torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    with open("ran", "a") as ran:
        ran.write("x")
    def finish(*_):
        sys.exit(0)
    signal.signal(signal.SIGUSR1, finish)
    print("seen", json.dumps({
        "warm": warm, "pid": os.getpid(), "version": VERSION, "random": [random.random(), numpy.random.rand(), torch.rand(1).item()],
        "same": {
            "environment": dict(os.environ), "argv": sys.argv, "orig_argv": sys.orig_argv, "path": sys.path, "main": __file__,
            "threads": torch.get_num_threads(), "python_threads": threading.active_count(), "nice": os.nice(0),
            "cpus": sorted(os.sched_getaffinity(0)), "cuda": torch.cuda.is_initialized(), "folder": os.getcwd(),
            "blocked": sorted(signal.pthread_sigmask(0, [])), "finders": [str(type(each)) for each in sys.meta_path],
        }}))
    while True:
        time.sleep(0.05)
"""


def script(box, before="", after="", version=1):
    head = f"import os, sys\nwarm = 'torch' in sys.modules\nVERSION = {version}\n{before}\nimport torch\n{after}\n"
    return box.write("train.py", head + box.write("body.txt", REPORT).read_text())


def launch(box, *flags, program=("train.py",), **env):
    return box.start(
        "launch",
        "--max-restarts",
        5,
        *flags,
        *program,
        "--lr",
        "${local_rank}",
        env={"LOGLEVEL": "DEBUG", **env},
    )


def seen(job, count):
    return [json.loads(text) for text in job.expect("^seen (.*)", count)]


def restart(job, workers=1):
    """Kills a worker, and returns what the workers of the next attempt see."""
    before = seen(job, workers)
    os.kill(before[-1]["pid"], signal.SIGKILL)
    return seen(job, len(before) + workers)[len(before) :]


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]])
def test_a_warm_start_sees_what_a_cold_one_does(box, program):
    script(box, before="import argparse, numpy")
    workers = 2 if len(program) == 1 else 1
    job = launch(box, "--nproc-per-node", workers, program=program)
    job.expect("the spares are ready")
    cold = seen(job, workers)
    assert (box.folder / "ran").read_text() == "x" * workers
    warm = restart(job, workers)
    assert [each["warm"] for each in cold + warm] == [False] * workers + [True] * workers
    assert len({number for each in cold + warm for number in each["random"]}) == 6 * workers

    def by_rank(attempt):
        return sorted((each["same"] for each in attempt), key=lambda same: same["environment"]["RANK"])

    for first, second in zip(by_rank(cold), by_rank(warm), strict=True):
        error_file = first["environment"]["TORCHELASTIC_ERROR_FILE"].replace("attempt_0", "attempt_1")
        first["environment"] |= {
            "TORCHELASTIC_RESTART_COUNT": "1",
            "DTRAIN_ATTEMPT": "1",
            "TORCHELASTIC_ERROR_FILE": error_file,
        }
        assert first == second
    job.signal(signal.SIGUSR1)
    assert job.wait() == 0


def test_torch_reads_none_of_the_variables_that_change_between_attempts_as_it_loads(box):
    watch = """
        import os
        read = set()
        class Watched(dict):
            def __getitem__(self, name):
                read.add(name.decode())
                return super().__getitem__(name)
        os.environ._data = Watched(os.environ._data)
        import torch._dynamo
        print(*read)
    """
    read = box.run(box.write("watch.py", watch), program=sys.executable, status=0).stdout.split()
    assert "TORCH_COMPILE_DISABLE" in read
    changing = (
        "RANK",
        "WORLD_SIZE",
        "GROUP_",
        "ROLE_",
        "MASTER_",
        "TORCHELASTIC_RESTART",
        "TORCHELASTIC_ERROR",
        "GLOO_",
    )
    assert [name for name in read if name.startswith(changing)] == []


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ("os.environ['OMP_NUM_THREADS'] = '2'", "sets OMP_NUM_THREADS"),
        ("sys.path.insert(0, 'vendored')", "changes sys.path"),
        ("import patches", "imports patches"),
    ],
)
def test_a_script_that_prepares_the_ground_for_torch_starts_cold(box, before, reason):
    box.write("patches.py", "")
    script(box, before)
    job = launch(box)
    job.expect(f"restarts will be cold: the script {reason} before it imports torch")
    assert not restart(job)[0]["warm"]


def test_only_torch_is_loaded_if_the_script_sets_a_variable_after_it(box):
    script(
        box,
        after="os.environ['TORCH_COMPILE_DISABLE'] = '1'\nprint('dynamo', 'torch._dynamo' in sys.modules)",
    )
    job = launch(box)
    job.expect("the spares are ready")
    assert restart(job)[0]["warm"]
    assert job.expect("^dynamo (.*)", 2) == ["False", "False"]


def test_the_files_on_disk_at_the_restart_are_the_ones_that_run(box):
    script(box)
    job = launch(box)
    job.expect("the spares are ready")
    script(box, version=2)
    assert [(each["warm"], each["version"]) for each in restart(job)] == [(False, 2)]
    job.expect("the script has changed")

    job.expect("the spares are ready", 2)
    box.write("dill.py", "from pickle import *\ndef extend(use_dill): pass")
    assert not restart(job)[0]["warm"]
    job.expect("dill.py beside it")


def test_spares_can_be_turned_off(box):
    script(box)
    job = launch(box, "--no-warm-spares")
    assert not restart(job)[0]["warm"]
    assert "spare" not in job.output.replace(str(box.folder), "").replace("test_spares", "")


def test_a_spare_is_the_oom_killers_first_choice_until_it_is_a_worker(box):
    def score(pid):
        return Path(f"/proc/{pid}/oom_score_adj").read_text()

    job = launch(box, program=[script(box)])
    job.expect("the spares are ready")
    (spare,) = spares_of(box, job)
    assert score(spare) == "1000\n"
    assert restart(job)[0]["pid"] == spare
    assert score(spare) == score(job.pid)


def test_no_spare_is_loaded_for_the_last_attempt(box):
    path = script(box, after="import torch._dynamo")
    last = box.start("launch", "--max-restarts", 1, path, env={"LOGLEVEL": "DEBUG"})
    last.expect("the spares are ready")
    assert restart(last)[0]["warm"]
    # A job that has restarts left measures out the time in which they would have been loaded.
    other = launch(box, program=[box.write("other.py", path.read_text())])
    other.expect("the spares are ready")
    assert box.run("-c", "-f", str(path), program="pgrep").stdout == "2\n"  # The launcher and its worker.


def test_spares_give_way_to_a_job_that_needs_their_memory(box, memory_limit):
    grow = """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        import torch._dynamo
        print("waiting")
        signal.sigwait([signal.SIGUSR1])
        hoard = b"x" * (1100 << 20)
    """
    path = box.write("train.py", grow)
    job = box.start("launch", "--max-restarts", 3, path, env={"LOGLEVEL": "DEBUG"}, **memory_limit(1400))
    job.expect("the spares are ready")
    job.signal(signal.SIGUSR1)
    job.expect("restarts will be cold from now on|starting attempt 2")
    assert "starting attempt 2" not in job.output
    assert job.wait() == 0
