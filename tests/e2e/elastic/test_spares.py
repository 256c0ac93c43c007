"""A warm start is a cold start, sooner."""

import json
import os
import signal
from pathlib import Path

import pytest
from harness import variant
from nodes import spares_of

REPORT = """
    import json, random, signal, threading, time
    import numpy
    torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1).step()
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


@pytest.mark.parametrize("program", [["train.py"], variant(["-m", "train"])])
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
    assert box.status()["warm"]
    job.signal(signal.SIGUSR1)
    assert job.wait() == 0
    assert [attempt["warm"] for attempt in box.report()["attempts"]] == [False, True]


@pytest.fixture
def installed(box):
    """Writes modules where they count as installed, and returns the variables that make them found."""

    def install(**modules):
        for name, text in modules.items():
            box.write(f"site-packages/{name}.py", text)
        return {"PYTHONPATH": box.folder / "site-packages"}

    return install


# It is as slow to import as counts, and notes what it found then.
PACKAGE = """
    import os, sys, time
    time.sleep(0.2)
    found = [os.environ.get("SETTING"), "vendored" in sys.path]
"""
# It ends its start as a training script does, without the time that torch takes.
SMALL_REPORT = """
print("seen", json.dumps({"pid": os.getpid(), "warm": warm, "found": package.found, "setting": os.environ.get("SETTING")}))
sys.modules["_dtrain_probe"].worker_channel.send("stepped")
signal.pause()
"""


def small_script(box, body):
    return box.write(
        "train.py", f"import json, os, signal, sys\nwarm = 'package' in sys.modules\n{body}\n{SMALL_REPORT}"
    )


@pytest.mark.parametrize(
    "body",
    [
        "os.environ['SETTING'] = 'x' + os.environ['RANK']\nsys.path.insert(0, 'vendored')\nimport package",
        "import own\nown.prepare()\nimport package",
        "from dotenv import load_dotenv\nload_dotenv()\nimport package",
        "from own import package\nos.environ['SETTING'] = 'late'",
    ],
)
def test_packages_load_under_what_the_script_sets_first_and_its_own_code_runs_once(box, installed, body):
    own = """
        import os
        with open("ran", "a") as ran:
            ran.write("x")
        def prepare():
            os.environ.setdefault("SETTING", "prepared")
    """
    box.write("own.py", own + ("    import package\n" if "from own" in body else ""))
    small_script(box, f"open('ran', 'a').close()\n{body}")
    box.write(".env", "SETTING=from a file")
    dotenv = "import os\ndef load_dotenv():\n    os.environ.update([open('.env').read().split('=')])"
    job = launch(box, **installed(package=PACKAGE, dotenv=dotenv))
    job.expect("the spares are ready")
    (cold,) = seen(job, 1)
    assert (box.folder / "ran").read_text() == "x" * ("own" in body)
    (warm,) = restart(job)
    assert (warm["warm"], warm["found"], warm["setting"]) == (True, cold["found"], cold["setting"])
    assert (box.folder / "ran").read_text() == "xx" * ("own" in body)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("os.environ['SETTING'] = open('latest').read()", r"train.py:3 sets SETTING .* before train.py:4 imports package. Move"),
        ("os.environ['SETTING'] = os.environ['DTRAIN_ATTEMPT']", "train.py:3 sets SETTING"),
        ("sys.path.append(open('latest').read())", "train.py:3 sets sys.path .* Use PYTHONPATH"),
        ("os.chdir('site-packages')", "the working folder changed before train.py:4 imports package"),
        ("import time; time.sleep = abs", "train.py:3 changes time.sleep before train.py:4 imports package"),
    ],
)  # fmt: skip
def test_a_start_that_might_differ_is_cold_and_the_line_is_named(box, installed, body, message):
    box.write("latest", "first")
    small_script(box, f"{body}\nimport package")
    job = launch(
        box,
        **installed(
            package=PACKAGE.replace(
                "time.sleep(0.2)", "time.sleep(0.2); __import__('select').select([], [], [], 0.2)"
            )
        ),
    )
    job.expect(f"restarts will be cold: .*{message}")
    box.write("latest", "second")
    (after,) = restart(job)
    assert (after["warm"], after["found"][0]) == (False, after["setting"])
    assert not box.status()["warm"]


def test_a_package_that_loads_the_users_code_is_left_to_the_script(box, installed):
    box.write("plugin.py", "open('ran', 'a').write('x')")
    small_script(box, "import package")
    job = launch(box, **installed(package=PACKAGE + "    import plugin"))
    job.expect("restarts will be cold: train.py:3 imports package, which loads your plugin.py")
    assert (box.folder / "ran").read_text() == "x"


def test_a_resize_is_cold_if_a_package_has_read_the_world_size(box, cluster, installed):
    path = small_script(box, "import package")
    env = {"LOGLEVEL": "DEBUG", **installed(package=PACKAGE.replace("SETTING", "WORLD_SIZE"))}
    first = cluster.dynamic("1:2", "--rdzv-conf", "last_call_timeout=0", program=[path], env=env)
    first.expect("the spares are ready")
    cluster.dynamic("1:2", "--rdzv-conf", "last_call_timeout=0", program=[path], env=env)
    first.expect(
        "this start is cold: WORLD_SIZE has changed, and package read it when .*train.py:3 imported it"
    )
    assert [each["found"][0] for each in seen(first, 2)] == ["1", "2"]


WRAPPER = """
    echo x >> wrapped
    python3 -c "import json"
    python3 -c "import other" &
    export SETTING=$(cat latest)
    ulimit -n 500
    cd site-packages
    python3 ../train.py "$@" 2> ../errors 27< ../latest
    status=$?
    echo "ended with $status"
    exit $status
"""


def test_a_wrapper_runs_at_the_restart_and_its_python_is_warm(box, installed):
    box.write("latest", "first")
    body = """import package, resource
signal.signal(signal.SIGUSR1, lambda *_: sys.exit("told to end"))
print("has", os.path.basename(os.getcwd()), resource.getrlimit(resource.RLIMIT_NOFILE)[0], os.read(27, 9), sorted(os.environ))"""
    small_script(box, body)
    wrapper = box.write("run.sh", WRAPPER)
    job = launch(
        box,
        program=["--no-python", "bash", wrapper],
        PYTHONUNBUFFERED=1,
        **installed(package=PACKAGE, other=PACKAGE.replace("0.2", "0.3")),
    )
    job.expect("the spares are ready")
    assert (box.folder / "wrapped").read_text() == "x\n"
    assert [(each["warm"], each["found"][0]) for each in restart(job)] == [(True, "first")]
    cold, warm = job.expect("^has (.*)", 2)
    assert cold == warm

    job.expect("the spares are ready", 2)
    assert restart(job)[0]["warm"]
    assert job.expect(r"ended with (\d+)", 2) == ["137", "137"]

    job.expect("the spares are ready", 3)
    box.write("latest", "second")
    job.signal(signal.SIGUSR1)
    assert job.expect(r"ended with (\d+)", 3)[-1] == "1"
    job.expect("this start is cold: the wrapper has given SETTING another value")
    assert [(each["warm"], each["found"][0]) for each in seen(job, 4)[3:]] == [(False, "second")]
    job.expect("the spares are ready", 4)
    assert restart(job)[0]["warm"]
    job.signal(signal.SIGTERM)
    job.wait()
    assert box.run("-f", r"\.\./train.py|" + str(wrapper), program="pgrep").stdout == ""


def test_hugging_face_and_lightning_are_loaded(box):
    imports = "import multiprocessing, accelerate, lightning\nfrom transformers import Trainer"
    loaded = "print('loaded', {'transformers.trainer', 'lightning', 'accelerate'} <= set(sys.modules))"
    script(box, before=f"{loaded}\nos.environ['TOKENIZERS_PARALLELISM'] = 'false'\n{imports}")
    job = launch(box)
    job.expect("the spares are ready")
    restart(job)
    assert job.expect("^loaded (.*)", 2) == ["False", "True"]
    assert "restarts will" not in job.output


def test_the_files_on_disk_at_the_restart_are_the_ones_that_run(box, installed):
    small_script(box, "import package")
    job = launch(box, **installed(package=PACKAGE + "    import dill", dill=""))
    job.expect("the spares are ready")
    small_script(box, "import package\nos.environ['SETTING'] = 'new'")
    assert [(each["warm"], each["setting"]) for each in restart(job)] == [(False, "new")]
    job.expect("this start is cold: train.py has changed")

    job.expect("the spares are ready", 2)
    box.write("dill.py", "")
    assert not restart(job)[0]["warm"]
    job.expect("dill.py now hides a module")


def test_spares_can_be_turned_off(box, installed):
    small_script(box, "import package")
    job = launch(box, "--no-warm-spares", **installed(package=PACKAGE))
    assert not restart(job)[0]["warm"]
    assert "spare" not in job.output.replace(str(box.folder), "").replace("test_spares", "")


def test_a_spare_is_the_oom_killers_first_choice_until_it_is_a_worker(box, installed):
    def score(pid):
        return Path(f"/proc/{pid}/oom_score_adj").read_text()

    job = launch(box, program=[small_script(box, "import package")], **installed(package=PACKAGE))
    job.expect("the spares are ready")
    (spare,) = spares_of(box, job)
    assert score(spare) == "1000\n"
    assert restart(job)[0]["pid"] == spare
    assert score(spare) == score(job.pid)


def test_no_spare_is_loaded_for_the_last_attempt(box, installed):
    path, env = small_script(box, "import package"), installed(package=PACKAGE)
    last = box.start("launch", "--max-restarts", 1, path, env={"LOGLEVEL": "DEBUG", **env})
    last.expect("the spares are ready")
    assert restart(last)[0]["warm"]
    # A job that has restarts left measures out the time in which they would have been loaded.
    other = launch(box, program=[box.write("other.py", path.read_text())], **env)
    other.expect("the spares are ready")
    assert box.run("-c", "-f", str(path), program="pgrep").stdout == "2\n"  # The launcher and its worker.


def test_spares_give_way_to_a_job_that_needs_their_memory(box, memory_limit):
    grow = """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        import torch._dynamo
        print("waiting")
        signal.sigwait([signal.SIGUSR1])
        hoard = b"x" * (1150 << 20)
    """
    path = box.write("train.py", grow)
    job = box.start("launch", "--max-restarts", 3, path, env={"LOGLEVEL": "DEBUG"}, **memory_limit(1700))
    job.expect("the spares are ready")
    job.signal(signal.SIGUSR1)
    job.expect("restarts will be cold from now on|starting attempt 2")
    assert "starting attempt 2" not in job.output
    assert job.wait() == 0
