"""However a job is interrupted, kept state leads to the unbroken run's bits."""

import json
import re
import signal

import pytest
from harness import ROOT, TORCHRUN, variant
from nodes import QUICK_SILENCE, Network
from runs import SCRIPTS, SLOW, beginnings, bits, run


@pytest.mark.parametrize(
    ("kind", "ranks", "env"),
    [("ddp", 2, {"LOADER_WORKERS": 1}), ("fsdp", 2, {}), variant("ddp", 3, {}), variant("accelerate", 2, {})],
)
def test_a_loop(box, kind, ranks, env):
    env = env | {"EPOCHS": 2 * ranks}
    unbroken = run(box, ranks, "loop.py", kind, restarts=0, **env)
    kills = json.dumps([[13, [1]], [27, list(range(ranks))]])
    broken = run(box, ranks, "loop.py", kind, restarts=2, KILLS=kills, **SLOW, **env)
    assert bits(broken) == bits(unbroken)
    assert 0 < beginnings(broken)[2] <= 27


@pytest.mark.parametrize("script", ["hugging_face.py", "lightning_module.py"])
def test_a_trainer(box, script):
    unbroken = run(box, 2, script, restarts=0, UNPROTECTED=1)
    broken = run(box, 2, script, "kept", restarts=2, KILLS=json.dumps([[6, [0]], [23, [0, 1]]]), **SLOW)
    assert bits(broken) == bits(unbroken)
    assert 0 < beginnings(broken)[2] <= 23
    assert list(box.folder.glob("out/checkpoint-30/optimizer.pt")) or list(
        box.folder.glob("checkpoints/*step=32*")
    )

    again = run(box, 2, script, "kept", restarts=0)
    assert (beginnings(again), bits(again)) == ([], bits(unbroken))


@pytest.mark.variant
def test_a_trainer_on_a_stream(box):
    unbroken = run(box, 2, "hugging_face.py", restarts=0, UNPROTECTED=1, STREAM=1)
    broken = run(box, 2, "hugging_face.py", KILLS=json.dumps([[23, [1]]]), STREAM=1, **SLOW)
    assert bits(broken) == bits(unbroken)
    assert beginnings(broken)[1] > 0


def test_preemption_and_a_rerun_under_another_launcher(box):
    unbroken = run(box, 2, "loop.py", "ddp", restarts=0)
    job = box.start(
        "launch",
        "--nproc-per-node",
        2,
        SCRIPTS / "loop.py",
        "ddp",
        "a folder",
        env={"LOGLEVEL": "DEBUG", "EPOCHS": 4, "STEP_SECONDS": 0.2},
    )
    step = int(job.expect(r"kept the state of step (\d+)", 2)[-1])
    job.signal(signal.SIGTERM)
    job.wait()
    (commit,) = (box.folder / "a folder").iterdir()
    assert int(commit.name.split("-")[1]) >= step

    (box.folder / "installed").mkdir()
    (box.folder / "installed/dtrain").symlink_to(ROOT / "lib/python/dtrain")
    rerun = box.run(
        "--nproc-per-node",
        2,
        "--standalone",
        SCRIPTS / "loop.py",
        "ddp",
        "a folder",
        program=TORCHRUN,
        env={"PYTHONPATH": "installed"},
        status=0,
    )
    assert bits(rerun.stdout) == bits(unbroken)
    assert min(map(int, re.findall(r"restored (\d+)", rerun.stdout))) >= step
    # What was written without the launcher opens with it.
    assert "restored 32" in run(box, 2, "loop.py", "ddp", "a folder", restarts=0)


def test_a_lost_host_is_replaced_by_a_spare(box, cluster):
    kind, victim = "ddp", 0
    unbroken = run(box, 3, "loop.py", kind, restarts=0, EPOCHS=12)
    with Network(4) as network:

        def start(host):
            env = {"LOGLEVEL": "DEBUG", "EPOCHS": 12, "OMP_NUM_THREADS": 1, **SLOW}
            flags = ("--max-restarts", 3, "--no-warm-spares", *QUICK_SILENCE)
            return cluster.dynamic(
                3,
                *flags,
                host=network.address(0),
                prefix=network.on(host),
                program=(SCRIPTS / "loop.py", kind),
                env=env,
            )

        nodes = [start(host) for host in range(3)]
        nodes[0].expect("kept the state of step")
        nodes.append(start(3))
        nodes[3].expect("spare")
        nodes[0].expect("kept the state of step", 2)
        nodes.pop(victim).signal(signal.SIGKILL)
        assert [node.wait() for node in nodes] == [0, 0, 0]
    output = "".join(node.job.output for node in nodes)
    assert bits(output) == bits(unbroken)
    assert "begins at 0 " not in "".join(re.findall(r"attempt [1-9].*", output))
    assert "resuming after step" in nodes[-1].job.output
