"""The shipped jobs, the example worker, and what a user sees."""

import os
import pty
import re
import subprocess

import numpy as np
import pytest
from harness import ENGINE, FAKE_DRIVER, ROOT
from jobs import EXAMPLE_WORKER, NOISY, Job, Output, arrays, assert_close, layer, sequential
from safetensors.numpy import save_file


def run_shipped(box, *arguments):
    box.launch("--nproc-per-node", 2, *arguments)
    (folder,) = (box.folder / "runs").iterdir()
    return Output(folder, "").evaluations()


@pytest.mark.parametrize(("name", "accuracy"), [("vit", 0.4), ("distillation", 0.82)])
def test_a_shipped_classifier_learns(box, name, accuracy):
    assert run_shipped(box, ROOT / "configs" / f"{name}.yaml")[-1]["accuracy"] >= accuracy


def test_super_resolution_learns(box):
    assert run_shipped(box, ROOT / "configs" / "super-resolution.yaml")[-1]["loss"] < 0.012


def test_the_full_job_takes_its_data_from_a_named_folder(box):
    slice_folder = ROOT / "configs" / "data" / "fashion-mnist"
    plan = box.run(
        "check", ROOT / "configs" / "fashion-mnist-full.yaml", f"data.root={slice_folder}", status=0
    )
    assert "3400 samples to train on" in plan.stdout


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_example_worker_learns_from_ragged_labels(box, precision):
    job = ROOT / "apps" / "example-worker" / "squares.yaml"
    evaluations = run_shipped(box, "--no-python", EXAMPLE_WORKER, job, f"train.precision={precision}")
    assert evaluations[-1]["loss"] < 0.005  # Guessing the same everywhere gives 0.036.


def test_training_on_the_cpu_beside_a_driver_says_what_cuda_finds_wrong(box):
    """This loads libdtrain_cuda.so and the real CUDA runtime, for which the stand-in driver is too old."""
    with_driver = {"LD_LIBRARY_PATH": FAKE_DRIVER, "FAKE_GPUS": 1}
    assert re.search("GPUs cannot be used: .*driver", Job(box).run(env=with_driver).text)
    assert "GPUs cannot be used" not in Job(box).check("train.device=cpu", env=with_driver)
    assert "GPUs cannot be used" not in Job(box).check()


def test_order_and_augmentation_do_not_depend_on_the_workers(box):
    job = Job(box, NOISY, model=Job(box).spec["model"])
    job.spec["data"]["train"]["transforms"] = [
        layer("RandomResizedCrop", size=8),
        *NOISY["data"]["train"]["transforms"],
    ]
    alone = job.run("data.threads=0", output="alone").weights()
    assert_close(job.run("train.micro_batch_size=2", "data.threads=3", ranks=3).weights(), alone, 1e-5)
    with pytest.raises(AssertionError):
        assert_close(job.run("data.train.transforms=null", output="plain").weights(), alone, 1e-3)


def test_a_split_is_seeded_and_counts_each_sample_once(box):
    # The model gives 0 and the targets are powers of two, so a loss spells out which samples it was over.
    data = arrays(box, "bits", np.zeros((20, 1), np.float32), 2.0 ** np.arange(20, dtype=np.float32))
    job = Job(
        box,
        data={"train": data},
        model=sequential(layer("PReLU")),
        loss=layer("L1Loss"),
        train={"global_batch_size": 15},
    )
    job.spec["data"]["eval"] = {"split": 0.25}

    def members(*overrides, **options):
        output = job.run(*overrides, **options)
        trained, held_out = round(output.steps()[0]["loss"] * 15), round(output.evaluations()[0]["loss"] * 5)
        assert (trained ^ held_out, held_out.bit_count()) == (2**20 - 1, 5)
        return held_out

    assert (
        members(output="a")
        == members("train.micro_batch_size=1", ranks=3, output="b")
        != members("seed=1", output="c")
    )


def test_fine_tuning_skips_a_head_of_another_size(box):
    job = Job(box)
    trained = job.run(output="trained")
    changes = "model.layers.3.out_features=7", "model.skip_weights=['3']", "model.frozen=['1']"
    tuned = job.run(f"model.weights={trained.checkpoints()[-1]}", *changes).weights()
    assert (tuned["1.weight"] == trained.weights()["1.weight"]).all()
    assert tuned["3.weight"].shape == (7, 16)


def test_published_weights_may_be_in_half_precision(box):
    job = Job(box, optimizer={"lr": 0})
    halves = {name: array.astype(np.float16) for name, array in job.run(output="first").weights().items()}
    save_file(halves, box.folder / "half.safetensors")
    assert_close(job.run("model.weights=half.safetensors").weights(), halves, 0)


@pytest.mark.parametrize(
    ("model", "parameters", "name"),
    [
        (layer("ResNet", depth=18), 11_689_512, "layer2.0.downsample.1.running_var"),
        (layer("ResNet", depth=20, num_classes=10), 272_474, "layer3.2.conv2.weight"),
        (
            layer("VisionTransformer", img_size=8, patch_size=4, embed_dim=12, depth=1, num_classes=4),
            2_620,
            "blocks.0.attn.qkv.bias",
        ),
    ],
)
def test_architectures_have_the_published_sizes_and_names(box, model, parameters, name):
    weights = Job(box, samples=8, model=model, train={"epochs": 1}).run().weights()
    assert (
        sum(array.size for key, array in weights.items() if "running" not in key and "tracked" not in key)
        == parameters
    )
    assert name in weights


def test_a_terminal_gets_a_bar_and_a_pipe_gets_lines(box):
    job = Job(box, train={"log_every": 5})
    piped = job.run(output="piped").text
    assert re.findall(r"^epoch \d/3  step (\d+)/12  loss \S+  \d+ samples/s  [\d.]+s left$", piped, re.M) == [
        "5",
        "10",
        "12",
    ]
    assert "\r" not in piped

    ours, theirs = pty.openpty()
    subprocess.run([ENGINE, "job.json"], stdout=theirs, check=True, **box.options({"TERM": "xterm"}))
    os.close(theirs)
    shown = os.read(ours, 65536).decode()
    os.close(ours)
    assert re.search(r"\r\x1b\[K\[=+ +\] 1/12  loss \S+  \d+ samples/s  [\d.]+s left", shown)
