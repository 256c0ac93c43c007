"""dtrain sweep, with real launchers."""

import json
import os
import pty
import re
import signal
import subprocess

import pytest
from elastic.test_hardware import LOST, Gpus
from harness import DTRAIN, FAKE_DRIVER, ROOT, alive, eventually, needs_engine

# Its loss is --x. It waits at a report that a file names, so that a stop has time to arrive.
SCRIPT = """
    import os, signal, sys, dtrain
    x = sys.argv[2]
    with open("started", "a") as file:
        print(x, os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"), file=file)
    if x == "bad":
        raise ValueError("<b>no such x</b>")
    for epoch in range(1, 9):
        dtrain.log(val_loss=float(x) + 1 / epoch, loss=0, accuracy=float(x))
        if os.path.exists(f"wait-{x}-{epoch}"):
            signal.pause()
"""


def sweep(box, *words, status=0, **options):
    box.write("train.py", SCRIPT)
    return box.run("sweep", *words, status=status, **options)


def started(box):
    path = box.folder / "started"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def test_bad_trials_are_stopped_and_a_failure_is_explained(box):
    box.write("wait-3-1", "")
    words = ("--slots", 1, "train.py", "--x", "grid(2,3,bad,1)", "it's")
    result = json.loads(sweep(box, "--json", *words).stdout)
    assert [(each["state"], each["steps"]) for each in result["trials"]] == [
        ("finished", 8),
        ("stopped", 1),
        ("failed", 0),
        ("finished", 8),
    ]
    assert (result["best"]["settings"], result["best"]["metric"]) == ({"x": 1}, 1.125)
    assert result["best"]["command"] == "dtrain launch train.py --x 1 'it'\\''s'"
    assert "ValueError: <b>no such x</b>" in result["trials"][2]["cause"]
    page = (box.folder / result["page"]).read_text()
    assert page.count("<polyline") == 3 and "no such x" in page and "<b>" not in page

    text = sweep(box, *words).stdout
    assert [each[0] for each in started(box)] == ["2", "3", "bad", "1", "bad"]  # Only the failed one again.
    assert re.findall(r"(?m)^(\d) +(\w+)", text) == [
        *zip("4123", ["finished", "finished", "stopped", "failed"], strict=True)
    ]
    assert "train.py:6" in box.run("inspect", re.search("dtrain inspect (.*)", text)[1], status=0).stdout


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_sweep_leaves_nothing_running_and_goes_on(box, number):
    box.write("train.py", SCRIPT)
    box.write("wait-1-2", "")
    words = ("--slots", 1, "--json", "train.py", "--x", "grid(3,2,1,0)")
    first = box.start("sweep", *words)
    eventually(lambda: len(started(box)) == 3)
    assert "already running" in box.run("sweep", *words, status=2).stderr
    first.signal(number)
    assert first.wait() in (-number, 128 + number)
    eventually(lambda: not alive(started(box)[2][1]))
    (box.folder / "wait-1-2").unlink()
    result = json.loads(sweep(box, *words).stdout)
    assert [each[0] for each in started(box)] == ["3", "2", "1", "1", "0"]
    assert [each["metric"] for each in result["trials"]] == [3.125, 2.125, 1.125, 0.125]


def test_trials_fill_the_gpus_and_an_accuracy_is_maximised(box):
    env = {"LD_LIBRARY_PATH": FAKE_DRIVER, "FAKE_GPUS": 4, "CUDA_VISIBLE_DEVICES": "4,5,6,7"}
    flags = ("--json", "--nproc-per-node", 2, "--metric", "accuracy")
    result = json.loads(sweep(box, *flags, "train.py", "--x", "grid(1,2)", env=env).stdout)
    assert sorted((x, gpus) for x, _, gpus in started(box)) == [("1", "4,5")] * 2 + [("2", "6,7")] * 2
    assert result["best"]["command"] == "dtrain launch --nproc-per-node=2 train.py --x 2"


def test_a_metric_that_nothing_reports_ends_the_sweep(box):
    output = sweep(box, "--slots", 1, "--metric", "acc", "train.py", "--x", "uniform(0,1)", status=1).stdout
    assert (
        "reported no acc. Give --metric one of accuracy, loss, val_loss" in output and len(started(box)) == 1
    )


def test_trials_keep_their_state_apart_and_a_restart_counts_no_report_twice(box):
    script = """
        import os, sys, dtrain
        state = dtrain.State("shared")
        assert os.path.isdir(sys.argv[2] + "/logs")
        print("from", state.step, file=open("started", "a"), flush=True)
        for step in range(state.step, 4):
            dtrain.log(loss=float(sys.argv[1]))
            if step == 2 and os.environ["DTRAIN_ATTEMPT"] == "0":
                os._exit(1)
            state.commit()
    """
    words = (
        "--slots",
        1,
        "--max-restarts",
        1,
        "--no-warm-spares",
        box.write("kept.py", script),
        "grid(2,1)",
        "${trial_dir}",
    )
    result = json.loads(box.run("sweep", "--json", *words, status=0).stdout)
    assert result["best"]["command"].startswith(f"mkdir -p {result['best']['output']}/again && ")
    assert started(box)[0] == started(box)[2] == ["from", "0"] and not (box.folder / "shared").exists()
    assert (
        json.loads((box.folder / result["best"]["output"] / "trial.json").read_text())["curves"]["loss"][
            "reports"
        ]
        == 4
    )


def test_a_terminal_gets_a_live_table(box):
    box.write("train.py", SCRIPT)
    box.write("wait-1-2", "")
    ours, theirs = pty.openpty()
    words = [DTRAIN, "sweep", "--slots=1", "train.py", "--x", "grid(2,1,0)"]
    with subprocess.Popen(words, stdout=theirs, stderr=theirs, **box.options({"TERM": "xterm"})) as process:
        seen = b""
        try:
            while not re.search(rb"2 +running +1.5 +2 +1\r\n1 finished, 1 running, 1 waiting", seen):
                seen += os.read(ours, 4096)
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("train.py --x 1", "nothing to search"),
        ("missing.py grid(1)", "cannot open missing.py"),
        ("--trials 10001 train.py grid(1)", "from 1 to 10000"),
        ("--detach train.py grid(1)", "--detach"),
        ("--trails 2 train.py grid(1)", "Did you mean --trials"),
    ],
)
def test_mistakes(box, words, phrase):
    assert phrase in sweep(box, *words.split(), status=2).stderr
    assert not (box.folder / "runs").exists()


@needs_engine
def test_the_best_trial_of_a_job_file_is_its_plain_launch(box):
    job = (
        ROOT / "configs/fashion-mnist.yaml",
        "train.epochs=2",
        "model.layers=[{type: Flatten}, {type: Linear, in_features: 784, out_features: 10}]",
    )
    env = {"OMP_NUM_THREADS": 1, "PATH": f"{DTRAIN.parent}:{box.env['PATH']}"}
    best = json.loads(
        box.run("sweep", "--json", *job, "scheduler.max_lr=grid(1e-2,1e-6)", env=env, status=0).stdout
    )["best"]
    assert best["settings"] == {"scheduler.max_lr": 0.01}
    box.run("-c", best["command"] + " output=again", program="sh", env=env, status=0)
    for folder in (best["output"], "again"):
        last = json.loads((box.folder / folder / "metrics.jsonl").read_text().splitlines()[-1])
        assert (last["eval"]["loss"], last["step"]) == (best["metric"], best["steps"])


@needs_engine
def test_trials_of_fit_have_outputs_of_their_own(box):
    script = """
        import sys, torch, dtrain
        torch.manual_seed(0)
        data = torch.utils.data.TensorDataset(torch.eye(4), torch.arange(4))
        dtrain.fit(model=torch.nn.Linear(4, 4), data={"train": data, "eval": data}, loss={"type": "CrossEntropyLoss"}, output="shared",
                   optimizer={"type": "SGD", "lr": float(sys.argv[1])}, train={"epochs": 2, "global_batch_size": 4})
    """
    result = json.loads(
        box.run(
            "sweep", "--json", "--no-early-stopping", box.write("a.py", script), "grid(0.01,1)", status=0
        ).stdout
    )
    assert (
        result["best"]["trial"] == 2
        and len(list(box.folder.glob("runs/*/trial-*/fit-0/model.safetensors"))) == 2
    )


def test_a_slot_whose_gpu_is_lost_is_set_aside(box):
    gpus = Gpus(box.folder / "gpus", given="0,1")
    gpus.set(status=LOST)
    env = gpus.env | {"LD_LIBRARY_PATH": f"{gpus.env['LD_LIBRARY_PATH']}:{FAKE_DRIVER}", "FAKE_GPUS": 2}
    box.write(
        "train.py",
        SCRIPT.replace(
            'if os.path.exists(f"wait-{x}-{epoch}"):', 'if os.environ["CUDA_VISIBLE_DEVICES"] == "1":'
        ),
    )
    result = box.run(
        "sweep", "--json", "--no-early-stopping", "train.py", "--x", "grid(3,2,1)", env=env, status=0
    )
    assert [each["state"] for each in json.loads(result.stdout)["trials"]] == ["finished"] * 3
    assert result.stderr.count("set aside") == 1


@needs_engine
def test_the_cpu_in_place_of_gpus_is_pointed_out_once(box):
    env = {"LD_LIBRARY_PATH": FAKE_DRIVER, "FAKE_GPUS": 2}
    job = (ROOT / "configs/fashion-mnist.yaml", "train.epochs=null", "train.steps=1", "seed=grid(1,2)")
    assert box.run("sweep", *job, env=env, status=0).stderr.count("GPUs cannot be used") == 1
