"""Is it the same job? Between ranks, over restarts, and from one run to the next."""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess

import numpy as np
import pytest
from harness import DTRAIN, eventually, free_port, process_state
from jobs import NOISY, Job, arrays, assert_close, faulty, layer, linear, pictures, sequential
from PIL import Image

RESTARTS = ["--max-restarts", 3]


def two_nodes(box, job, change):
    """Each has its own copy of the job's files, and `change` alters the second's."""
    arguments = job.arguments(flags=["--nnodes", 2, "--master-port", free_port(), *RESTARTS])
    other = box.folder / "other"
    shutil.copytree(box.folder, other)
    change(other)
    return [
        box.start("launch", "--node-rank", rank, *arguments, cwd=folder)
        for rank, folder in enumerate([box.folder, other])
    ]


def rewrite(**changes):
    def change(folder):
        path = folder / "job.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def relabel(folder):
    np.save(folder / "train-targets.npy", np.load(folder / "train-targets.npy")[::-1])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (relabel, r"data.train.targets is \w+ here and \w+ there"),
        (rewrite(seed=4), "seed is 4 here and unset there"),
        (rewrite(parallel={"shard": "optimizer", "process_group": {"backend": "gloo"}}), "parallel.shard is"),
    ],
    ids=["labels", "seed", "sharding"],
)
def test_nodes_with_different_jobs_never_take_a_step(box, change, named):
    nodes = two_nodes(box, Job(box), change)
    assert [node.wait() for node in nodes] == [2, 2]
    assert re.search(named, " ".join(nodes[0].output.split()))
    (attempt,) = box.report()["attempts"]
    assert attempt["root_cause"]["ranks"] == [1]
    assert not (box.folder / "out").exists()


def test_nodes_may_differ_in_what_only_they_can_tell(box):
    job = Job(box)
    nodes = two_nodes(box, job, rewrite(data=job.spec["data"] | {"threads": 2}, checkpoint={"keep": 1}))
    assert [node.wait() for node in nodes] == [0, 0]


def start_and_halt(job, ranks, *flags):
    """Returns the launcher, and rank 0's pid once that hangs in its fifth step."""
    running = job.start(ranks=ranks, flags=[*RESTARTS, "--no-warm-spares", *flags], env={"FAULT": "hang 0 5"})
    return running, int(running.expect(r"pid (\d+) hangs")[0])


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_edit_does_not_change_a_running_job(box, ranks):
    job = faulty(box, NOISY)
    unbroken = job.run(ranks=ranks, output="unbroken")
    running, pid = start_and_halt(job, ranks)
    rewrite(seed=9)(box.folder)
    os.kill(pid, signal.SIGKILL)
    assert running.wait() == 0, running.output
    assert job.output().bits() == unbroken.bits()


@pytest.mark.parametrize(("ranks", "flags"), [(1, []), (2, []), (2, ["--log-dir", "/dev/null"])])
def test_data_that_changes_under_a_running_job_ends_it(box, ranks, flags):
    job = faulty(box)
    running, pid = start_and_halt(job, ranks, *flags)
    labels = np.load(box.folder / "train-targets.npy")
    (box.folder / "train-targets.npy").unlink()
    np.save(box.folder / "train-targets.npy", labels[::-1])
    os.kill(pid, signal.SIGKILL)
    assert running.wait() == 2
    assert "data.train.targets" in running.output
    assert not (job.output().folder / "model.safetensors").exists()


def edit_during_a_step(box, job, edit):
    """Returns the launcher, once it has ended."""
    running = job.start(ranks=2, flags=RESTARTS, env={"FAULT": f"{signal.SIGSTOP.value} 1 5"})
    running.expect("step 4/")
    pid = box.status()["workers"][1]["pid"]
    eventually(lambda: process_state(pid) == "T")
    edit()
    os.kill(pid, signal.SIGCONT)
    running.wait()
    return running


def test_a_small_array_that_is_saved_anew_does_not_reach_the_running_job(box):
    job = faulty(box)
    unbroken = job.run(ranks=2, output="unbroken")
    edit_during_a_step(box, job, lambda: np.save(box.folder / "train-inputs.npy", pictures(9, 7)[0]))
    assert job.output().bits() == unbroken.bits()


@pytest.mark.parametrize("kind", ["array", "images"])
def test_steps_on_data_that_was_written_to_are_never_saved(box, kind):
    if kind == "array":
        source = arrays(box, "large", np.zeros((100_000, 192), np.uint8), np.zeros(100_000, np.uint8))
        path = box.folder / "large-inputs.npy"
    else:
        source = layer("image_folder", root="photos")
        for index in range(50):
            Image.new("RGB", (8, 8)).save(path := box.write(f"photos/{index % 4}/{index}.png", ""))
    train = {"epochs": None, "steps": 20}
    job = faulty(box, data={"train": source, "eval": None}, train=train, checkpoint={"every_steps": 4})
    ended = edit_during_a_step(box, job, lambda: change_byte(path, path.stat().st_size - 1))
    assert ended.wait() == 2
    assert f"{path.name} has changed while the job ran" in " ".join(ended.output.split())
    change_byte(path, path.stat().st_size - 1)
    assert job.run(ranks=2).bits() == job.run(ranks=2, output="unbroken").bits()


def test_weights_that_ranks_disagree_on_are_never_written(box):
    job = faulty(box, checkpoint={"every_steps": 3, "best": "loss"})
    unbroken = job.run(ranks=2, output="unbroken")
    failed = job.run(ranks=2, env={"FAULT": "drift 1 10"}, status=1)
    assert "rank 1 has other weights than rank 0 after step 12" in " ".join(failed.text.split())
    assert failed.checkpoints()[-1].name == "step-000000009.safetensors"
    assert not (failed.folder / "model.safetensors").exists()
    assert job.run(ranks=2).bits() == unbroken.bits()


def test_survivors_that_disagree_hand_nothing_on(box):
    job = faulty(box, checkpoint={"every_steps": 1000})
    unbroken = job.run(ranks=3, output="unbroken")
    broken = job.run(ranks=3, flags=RESTARTS, env={"FAULT": "drift 0 2 9 2 3"})
    assert "from the memory of rank" not in broken.text
    assert broken.bits() == unbroken.bits()


def change_byte(path, offset):
    """In place, and with the file's time put back."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        value = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([value ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def output_of(job, **options):
    return re.search(r"Output +(\S+)", job.check(**options))[1]


@pytest.mark.parametrize("cache", ["writable", "missing", "damaged"])
def test_one_byte_in_the_middle_of_a_large_array_makes_another_job(box, cache):
    count = 400_000
    data = arrays(box, "large", np.zeros((count, 192), np.uint8), np.zeros(count, np.uint8))
    job = Job(box, data={"train": data})
    env = {"XDG_CACHE_HOME": "/dev/null/cache"} if cache == "missing" else {}
    first = output_of(job, env=env)
    for remembered in box.folder.glob("cache/dtrain/*") if cache == "damaged" else []:
        remembered.write_bytes(remembered.read_bytes()[:-1] + b"x")
    assert output_of(job, env=env) == first
    change_byte(box.folder / "large-inputs.npy", count * 96)
    assert output_of(job, env=env) != first
    change_byte(box.folder / "large-inputs.npy", count * 96)
    assert output_of(job, env=env) == first


def test_a_suspended_holder_of_the_cache_does_not_block_a_start(box):
    data = arrays(box, "large", np.zeros((200_000, 192), np.uint8), np.zeros(200_000, np.uint8))
    job = Job(box, data={"train": data})
    first = output_of(job)
    (lock,) = box.folder.glob("cache/dtrain/*.lock")
    with lock.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert output_of(job) == first


def bytes_read_by_check(box):
    """The shell's counters take in those of a child that it has waited for."""
    script = f"{DTRAIN} check job.json >/dev/null && cat /proc/$$/io"
    return int(re.search(r"rchar: (\d+)", box.run("-c", script, program="sh", status=0).stdout)[1])


def test_every_image_counts_and_is_read_once(box):
    images = pictures(1500, 0)[0].transpose(0, 2, 3, 1)
    for index, image in enumerate(images):
        path = box.write(f"photos/{index % 4}/{index:04}.png", "")
        Image.fromarray(image).save(path)
        os.truncate(path, 30_000)
    job = Job(box, data={"train": layer("image_folder", root="photos"), "eval": None})
    first = output_of(job)
    eventually(lambda: bytes_read_by_check(box) < 1500 * 3000, "the checksums to be remembered")

    change_byte(box.folder / "photos/2/0702.png", 29_000)
    assert output_of(job) != first
    change_byte(box.folder / "photos/2/0702.png", 29_000)
    (box.folder / "photos").rename(box.folder / "moved")
    job.spec["data"]["train"]["root"] = "moved"
    assert output_of(job) == first


def test_a_gzipped_file_is_the_same_data(box):
    job = Job(box)
    plain = output_of(job)
    subprocess.run(["gzip", box.folder / "train-inputs.npy"], check=True)
    job.spec["data"]["train"]["inputs"] += ".gz"
    assert output_of(job) == plain


def test_test_data_and_class_names_are_no_part_of_the_training(box):
    job = Job(box)
    plain = output_of(job)
    job.spec["data"] |= {"test": job.spec["data"]["eval"], "classes": list("abcd")}
    assert output_of(job) == plain


@pytest.mark.parametrize(("first", "second"), [("loss", "accuracy"), ("accuracy", "loss")])
def test_the_best_weights_are_judged_by_the_metric_of_today(box, first, second):
    job = Job(box, optimizer={"lr": 0.02})
    job.run("train.epochs=2", f"checkpoint.best={first}")
    output = job.run("train.epochs=12", f"checkpoint.best={second}")
    scores = [evaluation[second] for evaluation in output.evaluations()]
    best = scores.index(min(scores) if second == "loss" else max(scores)) + 1
    assert best > 2
    assert_close(
        output.weights("best.safetensors"), job.run(f"train.epochs={best}", output="short").weights(), 0
    )


def test_patience_starts_anew_with_another_metric(box):
    job = Job(box, optimizer={"lr": 0}, train={"early_stopping": {"patience": 2, "metric": "accuracy"}})
    job.run("train.epochs=2")
    assert len(job.run("train.epochs=9", "train.early_stopping.metric=loss").evaluations()) == 2 + 3


@pytest.mark.parametrize("output", ["/proc/runs/out", "job.json/out"])
def test_an_output_that_cannot_be_written_is_refused(box, output):
    job = Job(box)
    assert "cannot write in the output folder" in job.check(f"output={output}", status=2)
    job.run(output=output, flags=RESTARTS, status=2)
    assert len(box.report()["attempts"]) == 1


def test_check_refuses_an_output_that_holds_another_job(box):
    job = Job(box)
    job.run()
    assert "holds a different job" in job.check("output=out", "seed=3", status=2)


WIDE = sequential(layer("Flatten"), linear(192, 1000), linear(1000, 4))


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
@pytest.mark.parametrize(("size", "status", "words"), [("256k", 2, "is full"), ("1m", 1, "No space left")])
def test_a_full_disk_is_not_retried(box, size, status, words):
    arguments = " ".join(map(str, Job(box, model=WIDE).arguments(ranks=2, output="disk/out", flags=RESTARTS)))
    script = f"""
        mkdir disk && mount -t tmpfs -o size={size} none disk || exit 77
        {DTRAIN} check job.json output=disk/out; echo check gave $?
        {DTRAIN} launch {arguments}
    """
    result = box.run("--mount", "sh", "-c", script, program="unshare")
    if result.returncode == 77 or "unshare" in result.stderr:
        pytest.skip("file systems cannot be mounted here")
    assert (result.returncode, words in " ".join(result.stderr.split())) == (status, True), result.stderr
    assert f"check gave {2 if status == 2 else 0}" in result.stdout
    assert len(box.report()["attempts"]) == 1


def test_a_limit_on_file_size_is_not_retried_either(box):
    arguments = " ".join(map(str, Job(box, model=WIDE).arguments(flags=RESTARTS)))
    result = box.run("-c", f"ulimit -f 500; exec {DTRAIN} launch {arguments}", program="sh", status=1)
    assert "Make room" in " ".join(result.stderr.split())
    assert len(box.report()["attempts"]) == 1
