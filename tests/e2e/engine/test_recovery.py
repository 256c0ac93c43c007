"""Workers die, hang, come and go; the job loses no step and ends with the unbroken run's weights."""

import os
import random
import re
import signal
from contextlib import suppress

import pytest
from harness import eventually, free_port
from jobs import MLP, NOISY, Job, assert_close, faulty

RESTARTS = ["--max-restarts", 100]


def cause_of(attempt):
    return attempt["root_cause"]["kind"], attempt["root_cause"]["ranks"]


@pytest.mark.parametrize(("rank", "backend"), [(0, "auto"), (2, "auto"), (0, "gloo"), (1, "gloo")])
def test_survivors_go_on_from_memory(box, rank, backend):
    job = faulty(
        box, NOISY, parallel={"process_group": {"backend": backend}}, checkpoint={"every_steps": 1000}
    )
    unbroken = job.run(ranks=3, output="unbroken")
    broken = job.run(ranks=3, flags=RESTARTS, env={"FAULT": f"9 {rank} 3"})
    assert re.search(r"Going on after step 2, from the memory of rank \d", broken.text)
    assert (broken.bits(), broken.rows()) == (unbroken.bits(), unbroken.rows())
    failed, last = box.report()["attempts"]
    assert cause_of(failed) == ("signal", [rank])
    assert last["root_cause"] is None


@pytest.mark.parametrize(
    ("ranks", "shard"), [(1, "none"), (2, "optimizer"), (2, "gradients"), (3, "parameters")]
)
def test_state_that_died_comes_from_the_launcher(box, ranks, shard):
    job = faulty(box, NOISY, parallel={"shard": shard}, checkpoint={"every_steps": 1000})
    unbroken = job.run(ranks=ranks, output="unbroken")
    broken = job.run(ranks=ranks, flags=RESTARTS, env={"FAULT": f"9 {ranks - 1} 7"})
    assert re.search("Going on after step [1-6], from the launcher's memory", broken.text)
    assert (broken.bits(), broken.rows()) == (unbroken.bits(), unbroken.rows())


def test_weights_that_are_not_finite_are_never_kept(box):
    job = faulty(box, checkpoint={"every_steps": 1000})
    broken = job.run(flags=RESTARTS, env={"FAULT": "nan-gradient 0 1 9 0 2"})
    assert broken.bits() == job.run(output="unbroken").bits()


@pytest.mark.parametrize(
    ("backend", "words"),
    [("auto", "timed out waiting for rank 1"), ("gloo", "Timed out waiting|timeout caused")],
)
def test_a_hang_ends_at_the_timeout_and_names_its_rank(box, backend, words):
    job = faulty(box, parallel={"process_group": {"backend": backend, "timeout_seconds": 4}})
    job.run(ranks=2, env={"FAULT": "hang 1 3"}, flags=["--shutdown-timeout", 1], status=1)
    (attempt,) = box.report()["attempts"]
    assert cause_of(attempt) == ("hang", [1])
    assert "Replica::backward" in attempt["root_cause"]["traceback"]
    assert re.search(words, box.run("inspect", "--rank", 0).stdout)


@pytest.mark.parametrize(
    ("fault", "status", "kind", "words"),
    [("throw", 1, "exception", "a planted fault"), ("11", 139, "signal", "Replica::backward")],
)
def test_a_failing_rank_is_blamed(box, fault, status, kind, words):
    faulty(box).run(ranks=3, env={"FAULT": f"{fault} 1 3"}, status=status)
    (attempt,) = box.report()["attempts"]
    assert cause_of(attempt) == (kind, [1])
    assert words in attempt["root_cause"]["message"] + attempt["root_cause"]["traceback"]


@pytest.mark.parametrize("seed", range(2))
def test_random_kills_give_the_unbroken_bits(box, seed):
    """It saves at every step, so kills land in saves; those that follow at once land in recoveries."""
    job = Job(box, NOISY, train={"epochs": 40}, checkpoint={"every_steps": 1, "best": "loss"})
    unbroken = job.run("checkpoint.every_steps=1000", ranks=3, output="unbroken")
    chance = random.Random(seed)
    running = job.start(ranks=3, flags=RESTARTS)
    for goal in range(5, 100, 12):
        eventually(lambda goal=goal: len(job.output().steps()) >= goal)
        for _ in range(chance.choice([1, 1, 2, 3])):
            status = box.run("status", "--json")
            with suppress(ProcessLookupError, IndexError):
                os.kill(int(chance.choice(re.findall(r'"pid": ?([1-9]\d*)', status.stdout))), signal.SIGKILL)
    assert running.wait() == 0, running.output
    assert len(box.report()["attempts"]) > 2
    assert (job.output().bits(), job.output().rows()) == (unbroken.bits(), unbroken.rows())
    assert (job.output().folder / "best.safetensors").read_bytes() == (
        unbroken.folder / "best.safetensors"
    ).read_bytes()


@pytest.mark.parametrize("shard", ["none", "parameters"])
def test_a_resize_from_two_nodes_to_three_to_one(box, shard):
    """Each change waits for the job, which is then cut short, so nothing depends on its speed."""
    job = Job(
        box,
        NOISY,
        model=MLP,
        scheduler=None,
        optimizer={"type": "SGD", "lr": 1e-3},
        train={"epochs": 10**6},
        parallel={"shard": shard},
    )
    flags = [
        "--nnodes",
        "1:3",
        "--rdzv-backend",
        "c10d",
        "--rdzv-conf",
        "last_call_timeout=0.1",
        "--rdzv-endpoint",
        f"127.0.0.1:{free_port()}",
        *RESTARTS,
    ]

    def await_steps_on(workers):
        first.expect(f"Training .* on {workers} worker")
        goal = len(job.output().steps()) + 10
        eventually(lambda: len(job.output().steps()) > goal)

    first = job.start(ranks=2, flags=flags)
    await_steps_on(2)
    others = []
    for workers in (3, 4):
        others.append(job.start(flags=flags))
        await_steps_on(workers)
    for node in others:
        node.signal(signal.SIGKILL)
    first.expect("Training .* on 2 workers", count=2)
    await_steps_on(2)
    first.signal(signal.SIGTERM)
    first.wait()
    assert "shared memory and Gloo" in first.output
    # Shards that only two lost neighbours had come from the disk.
    assert shard == "parameters" or "checkpoint" not in first.output

    epochs = f"train.epochs={job.output().steps()[-1]['epoch'] + 2}"
    resized, unbroken = job.run(epochs), job.run(epochs, output="unbroken")
    assert [row["step"] for row in resized.rows()] == [row["step"] for row in unbroken.rows()]
    assert_close(resized.weights(), unbroken.weights())
