"""Stopping, resuming, and what guards an output folder."""

import json
import os
import random
import re
import signal

import pytest
from harness import ENGINE, eventually
from jobs import NOISY, Job, assert_close, faulty, layer, linear, pictures, sequential
from PIL import Image


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("number", "change"),
    [
        (signal.SIGTERM, {}),
        (signal.SIGTERM, {"parallel": {"shard": "gradients"}}),
        (signal.SIGTERM, {"parallel": {"shard": "parameters"}}),
        (
            signal.SIGINT,
            {"train": {"precision": "fp16", "scaler": {"init_scale": 1e7, "growth_interval": 4}}},
        ),
        (
            signal.SIGTERM,
            {"scheduler": layer("ReduceLROnPlateau", patience=1, threshold=0.9), "train": {"epochs": 5}},
        ),
    ],
)
def test_a_run_stopped_mid_epoch_resumes_to_the_same_bits(box, number, change):
    job = faulty(box, NOISY, change)
    unbroken = job.run(ranks=2, output="unbroken")
    stopped = job.run(ranks=2, env={"FAULT": f"{number.value} 1 10"}, status=None)
    assert [path.name for path in stopped.checkpoints()][-1] == "step-000000010.safetensors"
    assert not (stopped.folder / "model.safetensors").exists()
    resumed = job.run(ranks=2)
    assert "Resuming from the checkpoint of step 10" in resumed.text
    assert resumed.bits() == unbroken.bits()
    assert resumed.rows() == unbroken.rows()


def test_sigusr1_to_one_rank_makes_all_save_and_go_on(box):
    job = faulty(box, NOISY, {"parallel": {"shard": "gradients"}, "checkpoint": {"every_steps": 10**9}})
    unbroken = job.run(ranks=2, output="unbroken")
    signalled = job.run(ranks=2, env={"FAULT": f"{signal.SIGUSR1.value} 1 10"})
    assert signalled.checkpoints()[0].name == "step-000000010.safetensors"
    assert signalled.bits() == unbroken.bits()


def test_a_signal_to_the_launcher_saves(box):
    job = Job(box, train={"epochs": 100000}, checkpoint={"every_steps": 10**9})
    running = job.start(ranks=2)
    running.expect("step 3/")
    eventually(lambda: all(worker.get("step", 0) > 3 for worker in box.status()["workers"]))
    running.signal(signal.SIGTERM)
    assert running.wait() == 128 + signal.SIGTERM
    (saved,) = job.output().checkpoints()
    assert int(saved.stem.split("-")[1]) == job.output().steps()[-1]["step"]


def test_a_checkpoint_loads_at_any_world_size_and_sharding(box):
    job = Job(box, NOISY, model=Job(box).spec["model"], scheduler=None, train={"epochs": 6})
    unbroken = job.run(output="unbroken")
    for epochs, ranks, shard in [
        (1, 3, "optimizer"),
        (2, 2, "gradients"),
        (3, 3, "parameters"),
        (4, 2, "parameters"),
        (5, 1, "none"),
        (6, 4, "optimizer"),
    ]:
        pieced = job.run(
            f"train.epochs={epochs}", f"parallel.shard={shard}", "train.micro_batch_size=3", ranks=ranks
        )
    assert "checkpoint of step 20" in pieced.text
    assert_close(pieced.weights(), unbroken.weights(), 1e-5)


def test_mixed_precision_changes_nothing_that_is_stored(box):
    job = Job(box, NOISY, scheduler=None)
    plain = job.run(output="plain").weights()
    mixed = job.run("train.precision=fp16", "train.epochs=1").weights()
    assert {name: array.dtype for name, array in mixed.items()} == {
        name: array.dtype for name, array in plain.items()
    }
    assert "checkpoint of step 4" in job.run().text


def test_sharding_divides_the_optimizer_memory(box):
    wide = sequential(layer("Flatten"), linear(192, 2000), linear(2000, 2000), linear(2000, 4))
    job = Job(
        box,
        model=wide,
        optimizer=layer("AdamW", lr=1e-5),
        train={"epochs": 1000},
        checkpoint={"every_steps": 10**9},
    )

    def measure(shard):
        running = job.start(f"parallel.shard={shard}", ranks=4, output=shard)
        (state,) = running.expect(r"([\d.]+) MiB of optimizer state")
        running.expect("step 2/")
        with open(f"/proc/{box.status()['workers'][3]['pid']}/status") as status:
            resident = int(re.search(r"RssAnon:\s*(\d+)", status.read())[1]) / 1024
        running.signal(signal.SIGTERM)
        running.wait()
        return float(state), resident

    (whole, resident), (part, resident_sharded) = measure("none"), measure("optimizer")
    assert part == pytest.approx(whole / 4, rel=0.01)
    assert resident - resident_sharded > 0.4 * whole


def test_sigkill_at_any_point_of_a_save_leaves_a_checkpoint(box):
    job = Job(box, NOISY, train={"epochs": 15}, checkpoint={"every_steps": 1, "keep": 1})
    unbroken = job.run("checkpoint.every_steps=1000", output="unbroken")
    chance = random.Random(0)
    for goal in range(3, 40, 6):
        running = box.start("job.json", "output=out", program=ENGINE, env={"OMP_NUM_THREADS": 1})
        eventually(lambda goal=goal: len(job.output().steps()) >= goal + chance.randrange(4))
        running.signal(signal.SIGKILL)
        running.wait()
        assert job.output().checkpoints()
        assert "damaged" not in running.output
    resumed = job.run()
    assert "Resuming" in resumed.text
    assert (resumed.bits(), resumed.rows()) == (unbroken.bits(), unbroken.rows())


def test_a_damaged_checkpoint_falls_back_to_the_one_before(box):
    job = Job(box, NOISY, checkpoint={"every_steps": 3, "keep": 3})
    first = job.run(ranks=2)
    bits, rows = first.bits(), first.rows()
    oldest, middle, newest = first.checkpoints()
    os.truncate(newest, 1000)
    flipped = bytearray(middle.read_bytes())
    flipped[-9] ^= 1
    middle.write_bytes(flipped)
    again = job.run(ranks=2)
    assert f"{middle.name} is damaged" in again.text and "Falling back to step 6" in again.text
    assert (again.bits(), again.rows()) == (bits, rows)

    for path in again.checkpoints():
        path.write_bytes(b"")
    assert "every checkpoint" in job.run(status=2).text


def test_the_default_output_follows_what_is_trained(box):
    job = Job(box)
    job.run(output=None)
    again = job.run(
        "train.micro_batch_size=2",
        "parallel.shard=optimizer",
        "checkpoint.keep=1",
        "train.log_every=5",
        ranks=2,
        output=None,
    )
    assert "Finished 12 steps: loss" in again.text and "Training" not in again.text
    assert len(list(again.folder.iterdir())) == 1
    job.run("optimizer.lr=0.2", output=None)
    Job(box, samples=51).run(output=None)
    assert len(list(again.folder.glob("job-*"))) == 3


def test_other_images_under_the_same_names_are_another_job(box):
    def draw(seed):
        for index, image in enumerate(pictures(8, seed)[0].transpose(0, 2, 3, 1)):
            Image.fromarray(image).save(box.write(f"photos/{index % 2}/{index}.png", ""))

    job = Job(box, data={"train": layer("image_folder", root="photos"), "eval": None})
    draw(seed=0)
    job.run()
    job.run(output=None)
    draw(seed=1)
    assert "data.train.root was" in job.run(status=2).text
    assert "Training" in job.run(output=None).text
    draw(seed=0)
    assert "Training" not in job.run(output=None).text


def test_a_folder_of_a_later_format_is_refused(box):
    job = Job(box)
    record = job.run().folder / "job.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))
    assert "has format 99" in job.run(status=2).text


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("seed=1", "seed was unset and is now 1"),
        ("train.epochs=4", "scheduler.total_steps was 12 and is now 16"),
        ("data.train.targets=eval-targets.npy data.train.inputs=eval-inputs.npy", "data.train.inputs was"),
    ],
)
def test_a_different_job_is_refused_and_overwrites_nothing(box, change, reason):
    job = Job(box, NOISY)
    before = contents(job.run().folder)
    assert reason in job.run(*change.split(), ranks=2, status=2).text
    assert contents(job.output().folder) == before


def test_fewer_epochs_than_are_done_are_refused(box):
    job = Job(box)
    before = contents(job.run().folder)
    assert "has been trained for 12 steps" in job.run("train.epochs=2", status=2).text
    assert contents(job.output().folder) == before


def test_a_second_live_run_is_refused(box):
    job = Job(box, train={"epochs": 100000, "log_every": 100})
    first = job.start()
    first.expect("Training")
    assert "in use by another run" in job.run(status=2).text
    first.signal(signal.SIGTERM)
    assert first.wait() == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan 1 5", "the loss is not finite (nan) at step 5 on rank 1"),
        ("nan-gradient 1 6", "is not finite after step 6"),
    ],
)
def test_what_is_not_finite_stops_the_job_and_is_never_saved(box, fault, message):
    job = faulty(box, checkpoint={"every_steps": 2, "keep": 1}, train={"global_batch_size": 8})
    failed = job.run(ranks=2, env={"FAULT": fault}, flags=["--max-restarts", 2], status=1)
    assert message in failed.text or "at step 7 on ranks 0, 1" in failed.text
    assert len(box.report()["attempts"]) == 1
    assert [path.name for path in failed.checkpoints()] == ["step-000000004.safetensors"]


def test_early_stopping_keeps_the_best_weights(box):
    stopping = {"patience": 2, "min_delta": 0}
    job = Job(
        box,
        optimizer={"lr": 3},
        train={"epochs": 50, "early_stopping": stopping},
        checkpoint={"best": "loss"},
    )
    output = job.run(ranks=2)
    losses = [evaluation["loss"] for evaluation in output.evaluations()]
    best = losses.index(min(losses)) + 1
    assert len(losses) == best + 2 < 50
    assert "Stopped early" in output.text and "Stopped early" in job.run().text
    shorter = job.run(f"train.epochs={best}", ranks=2, output="shorter")
    assert (output.folder / "best.safetensors").read_bytes() == shorter.bits()
