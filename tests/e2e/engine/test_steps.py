"""The step as the unit of a job's length and of its evaluations, and buffers that rarely change."""

import signal

import numpy as np
import pytest
from jobs import MLP, NOISY, Job, faulty, layer, sequential


def evaluated_steps(output):
    return [row["step"] for row in output.rows() if "eval" in row]


def test_steps_that_fill_epochs_are_those_epochs(box):
    job = Job(box, NOISY)
    by_epochs, by_steps = job.run(output="epochs"), job.run("train.epochs=null", "train.steps=12")
    assert (by_steps.bits(), by_steps.rows()) == (by_epochs.bits(), by_epochs.rows())


def test_evaluations_come_when_asked_and_change_nothing(box):
    job = Job(box, NOISY, train={"epochs": None, "steps": 11})
    plain, often = job.run(output="plain"), job.run("train.eval_every=3")
    assert (evaluated_steps(plain), evaluated_steps(often)) == ([4, 8, 11], [3, 6, 9, 11])
    assert (often.bits(), often.steps()) == (plain.bits(), plain.steps())
    assert [row["epoch"] for row in often.steps()] == [0] * 4 + [1] * 4 + [2] * 3
    assert often.steps()[-1]["lr"] == pytest.approx(0.01 / 250000)


def test_a_job_that_ended_within_an_epoch_goes_on_as_if_unbroken(box):
    plateau = layer("ReduceLROnPlateau", patience=0, threshold=0.9)
    job = Job(box, NOISY, scheduler=plateau, train={"epochs": None, "steps": 14, "eval_every": 3})
    unbroken = job.run(output="unbroken")
    job.run("train.steps=7")
    assert job.run().bits() == unbroken.bits()
    assert len({row["lr"] for row in unbroken.steps()}) > 2


@pytest.mark.parametrize("step", [5, 6, 7])
def test_stages_of_steps_resume_on_either_side_of_their_border(box, step):
    stages = [{"steps": 6}, {"epochs": 1, "scheduler": layer("ExponentialLR", gamma=0.5, interval="step")}]
    job = faulty(box, NOISY, train={"epochs": None, "eval_every": 4}, stages=stages)
    unbroken = job.run(ranks=2, output="unbroken")
    job.run(ranks=2, env={"FAULT": f"{signal.SIGTERM.value} 0 {step}"}, status=128 + signal.SIGTERM)
    resumed = job.run(ranks=2)
    assert (resumed.bits(), resumed.rows()) == (unbroken.bits(), unbroken.rows())
    assert evaluated_steps(resumed) == [4, 6, 8, 10]


def test_patience_counts_evaluations(box):
    stopping = {"patience": 3, "metric": "accuracy"}
    output = Job(box, optimizer={"lr": 0}, train={"eval_every": 2, "early_stopping": stopping}).run()
    assert evaluated_steps(output) == [2, 4, 6, 8]
    assert "has not improved for 3 evaluations" in output.text


def test_a_schedule_of_epochs_does_not_stand_still_in_a_job_of_a_few_steps(box):
    job = Job(box, samples=200, scheduler=layer("CosineAnnealingLR"), train={"epochs": None, "steps": 4})
    rates = [row["lr"] for row in job.run().steps()]
    assert rates == pytest.approx(0.05 * (1 + np.cos(np.pi * np.arange(4) / 4)))
    assert "scheduler counts epochs, of which there are 4" in job.check("train.steps=40")


@pytest.mark.parametrize("fault", ["9 1 4", "9 0 5", "9 1 8"])
def test_a_buffer_that_begins_to_change_is_rank_0_s_from_that_step(box, fault):
    job = faulty(box, model=sequential(*MLP["layers"], layer("Table")), checkpoint={"every_steps": 1})
    unbroken = job.run(ranks=2, output="unbroken")
    assert unbroken.weights()["4.table"] > 0
    assert job.run(ranks=2, flags=["--max-restarts", 1], env={"FAULT": fault}).bits() == unbroken.bits()
