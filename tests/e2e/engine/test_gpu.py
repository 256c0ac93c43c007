"""The engine on a GPU, or else on the stand-ins. Ranks that outnumber the GPUs share one, over Gloo."""

import json
import os
import random
import re
import signal
from contextlib import suppress

import numpy as np
import pytest
import torch
from harness import ROOT, eventually
from jobs import NOISY, Job, conv, faulty, layer, linear, sequential
from reference import Reference

GPUS = torch.cuda.device_count()
GPU = "cuda" if GPUS else "stand-in"
RESTARTS = ["--max-restarts", 100]
NO_CHECKPOINTS = {"checkpoint": {"every_steps": 10**6}}

real = pytest.mark.skipif(GPUS == 0, reason="there is no GPU, or this PyTorch was built without CUDA")
stand_in = pytest.mark.skipif(
    GPUS > 0, reason="it plants a fault in the stand-ins, which a GPU would disturb"
)
peers_over_nccl = pytest.mark.skipif(0 < GPUS < 3, reason="it needs three GPUs")


@real
def test_the_main_job(box):
    output = box.launch(ROOT / "configs/fashion-mnist.yaml", "output=out").stdout
    assert "1 worker (CUDA)" in output
    assert Job(box).output().evaluations()[-1]["accuracy"] > 0.8


@pytest.mark.parametrize(
    ("train", "tolerance"),
    [
        ({"micro_batch_size": 3, "clip_grad_norm": 0.5}, 1e-4),
        ({"micro_batch_size": 3, "cuda_graph": "auto"}, 1e-4),
        pytest.param({"precision": "bf16"}, 2e-2, marks=real),
        pytest.param(
            {"precision": "fp16", "scaler": {"init_scale": 1e13, "backoff_factor": 1e-5}}, 5e-3, marks=real
        ),
    ],
)
def test_one_gpu_agrees_with_pytorch(box, train, tolerance):
    job = Job(box, device=GPU, train=train, scheduler=layer("OneCycleLR", max_lr=0.05))
    output = job.run()
    Reference(job).train().assert_matches(output, tolerance)
    assert "(CPU" not in output.text and "Warning" not in output.text


@pytest.mark.parametrize("shard", ["none", "optimizer", "gradients", "parameters"])
def test_two_ranks_agree_with_pytorch(box, shard):
    parallel = {"shard": shard, "ddp": {"bucket_cap_mb": 0.0002}}
    job = Job(box, device=GPU, optimizer=layer("AdamW"), parallel=parallel, train={"clip_grad_norm": 0.5})
    Reference(job).train().assert_matches(job.run(ranks=2))


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_batch_norm_s_statistics_are_pytorch_s(box, cuda_graph):
    norm = layer("BatchNorm2d", num_features=4, momentum=None)
    model = sequential(conv(3, 4, bias=False), norm, layer("Flatten"), linear(144, 4))
    job = Job(box, device=GPU, model=model, optimizer={"lr": 0.01}, train={"cuda_graph": cuda_graph})
    Reference(job).train().assert_matches(job.run())


@pytest.mark.parametrize(
    "change",
    [
        {},
        pytest.param({"train": {"precision": "bf16"}}, marks=real),
        pytest.param({"model": layer("ResNet", depth=8, num_classes=4)}, marks=real),
        pytest.param(
            {
                "model": layer(
                    "VisionTransformer",
                    img_size=8,
                    patch_size=1,
                    embed_dim=32,
                    depth=2,
                    num_heads=2,
                    num_classes=4,
                )
            },
            marks=real,
        ),
    ],
)
def test_a_graph_and_a_resume_change_no_bit(box, change):
    job = Job(box, NOISY, change, device=GPU, scheduler=None)
    plain = job.run("train.cuda_graph=false", output="plain")
    job.run("train.epochs=1", "train.cuda_graph=true")
    resumed = job.run("train.cuda_graph=true")
    assert "Resuming from the checkpoint" in resumed.text and "Note" not in resumed.text
    assert resumed.bits() == plain.bits()


@real
def test_batch_norm_learns_after_first_steps_that_overflowed(box):
    train = {"precision": "fp16", "scaler": {"init_scale": 1e10, "backoff_factor": 0.1}, "clip_grad_norm": 1}
    output = Job(box, NOISY, device=GPU, train=train, scheduler=None).run()
    assert [row.get("skipped", False) for row in output.steps()[:3]] == [True] * 3
    assert output.weights()["1.running_mean"].any()


def test_a_first_layer_that_works_in_place_sees_each_batch_once(box):
    model = sequential(layer("Flatten"), layer("ELU", alpha=3, inplace=True), linear(192, 4))
    job = Job(box, device=GPU, model=model, train={"cuda_graph": True})
    np.save(
        box.folder / "train-inputs.npy",
        np.random.default_rng(0).normal(size=(50, 3, 8, 8)).astype(np.float32),
    )
    Reference(job).train().assert_matches(job.run())


@real
def test_a_kernel_that_cannot_repeat_itself_is_named(box):
    model = sequential(conv(3, 4), layer("AdaptiveAvgPool2d", output_size=4), layer("Flatten"), linear(64, 4))
    job = Job(box, device=GPU, model=model)
    output = job.run()
    assert output.text.count("Note: adaptive_avg_pool2d_backward_cuda sums in no fixed order") == 1
    Reference(job).train().assert_matches(output)


@real
def test_a_language_model_trains_scores_and_predicts(box):
    text = np.random.default_rng(0).integers(7, size=101)
    text.astype(np.uint16).tofile(box.folder / "text.bin")
    source = layer("tokens", file="text.bin", dtype="uint16", sequence_length=5)
    model = sequential(layer("Embedding", num_embeddings=7, embedding_dim=4), linear(4, 7))
    data = {"train": source | {"shuffle": False}, "eval": source}
    job = Job(box, device=GPU, data=data, model=model, output="out")
    pair = tuple(torch.tensor(text[start : start + 100]).view(20, 5) for start in (0, 1))
    reference = Reference(job, dict.fromkeys(["train", "eval"], pair), class_axis=2).train()
    reference.assert_matches(job.run())

    scored = json.loads(box.run("eval", "--json", "job.json", status=0).stdout)
    assert scored["perplexity"] == pytest.approx(reference.evaluations[-1]["perplexity"], rel=1e-3)
    np.save(box.folder / "prompts.npy", pair[0])
    box.run("predict", "job.json", "prompts.npy", "-o", "logits.npy", status=0)
    np.testing.assert_allclose(np.load(box.folder / "logits.npy"), reference.values["model"], atol=1e-3)


@pytest.mark.parametrize(
    ("parallel", "depth", "source"),
    [
        ({}, 0, "the memory of rank"),
        ({"sync_batch_norm": True}, 80, "the memory of rank"),  # The launch queue fills behind a collective.
        ({"shard": "optimizer"}, 0, "the launcher's memory"),
        ({"shard": "parameters"}, 0, "the launcher's memory"),
    ],
)
def test_a_killed_rank_costs_no_bit(box, parallel, depth, source):
    first, *rest = NOISY["model"]["layers"]
    model = sequential(first, *[layer("ReLU")] * depth, *rest)
    job = faulty(box, NOISY, NO_CHECKPOINTS, device=GPU, model=model, parallel=parallel)
    unbroken = job.run(ranks=2, output="unbroken")
    broken = job.run(ranks=2, flags=RESTARTS, env={"FAULT": "9 0 6"})
    assert re.search(f"Going on after step [1-4], from {source}", broken.text), broken.text
    assert (broken.bits(), broken.rows()) == (unbroken.bits(), unbroken.rows())
    assert len(box.report()["attempts"]) == 2


def test_random_kills_give_the_unbroken_bits(box):
    job = Job(box, NOISY, NO_CHECKPOINTS, device=GPU, train={"epochs": 200 if GPUS else 15})
    unbroken = job.run(ranks=3, output="unbroken")
    chance = random.Random(0)
    running = job.start(ranks=3, flags=RESTARTS)
    for _ in range(3):
        goal = len(job.output().steps()) + 8
        eventually(lambda goal=goal: len(job.output().steps()) >= goal or running.process.poll() is not None)
        with suppress(ProcessLookupError, IndexError):
            status = box.run("status", "--json").stdout
            os.kill(int(chance.choice(re.findall(r'"pid": ?([1-9]\d*)', status))), signal.SIGKILL)
    assert running.wait() == 0, running.output
    assert "from the memory of rank" in running.output
    assert (job.output().bits(), job.output().rows()) == (unbroken.bits(), unbroken.rows())


@peers_over_nccl
def test_a_hang_names_its_collective(box):
    flags = ["--hang-timeout", 3, "--shutdown-timeout", 1]
    faulty(box, device=GPU).run(ranks=3, env={"FAULT": "hang 1 4"}, flags=flags, status=1)
    cause = box.report()["attempts"][0]["root_cause"]
    assert (cause["kind"], cause["ranks"]) == ("hang", [1])
    assert re.search(r"ranks 0, 2 waited .* in all_reduce \(collective \d+\)", cause["message"])


def test_one_rank_can_use_nccl(box):
    job = Job(
        box,
        device=GPU,
        parallel={"shard": "parameters", "process_group": {"backend": "nccl", "timeout_seconds": 60}},
    )
    output = job.run()
    Reference(job).train().assert_matches(output)
    assert "NCCL" in output.text


@real
def test_nccl_is_aborted_at_its_timeout_and_connects_again(box):
    group = {"process_group": {"backend": "nccl", "timeout_seconds": 1.5}}
    job = faulty(box, NOISY, NO_CHECKPOINTS, device=GPU, parallel=group)
    unbroken = job.run(output="unbroken")
    broken = job.run(flags=RESTARTS, env={"FAULT": "stall 0 6"})
    assert re.search(r"all_reduce #\d+ timed out", broken.text), broken.text
    assert "Going on after step 4, from the memory of rank 0" in broken.text
    assert broken.text.count("(CUDA, NCCL)") == 2
    assert (broken.bits(), broken.rows()) == (unbroken.bits(), unbroken.rows())


@stand_in
def test_sums_that_another_rank_s_abort_spoilt_are_not_applied(box):
    job = faulty(box, NOISY, NO_CHECKPOINTS, device=GPU)
    unbroken = job.run(ranks=2, output="unbroken")
    broken = job.run(ranks=2, flags=RESTARTS, env={"FAULT": "nccl 1 6"})
    assert "Going on after step 4, from the memory of rank 0" in broken.text
    assert (broken.bits(), broken.rows()) == (unbroken.bits(), unbroken.rows())


@stand_in
def test_a_plain_step_never_makes_the_host_wait(box):
    job = faulty(
        box, NOISY, NO_CHECKPOINTS, device=GPU, samples=160, train={"epochs": 1, "clip_grad_norm": 1}
    )
    first, last = re.findall(
        r"host waits (\d+)", job.run(ranks=2, env={"FAULT": "waits 0 5 waits 0 11"}).text
    )
    assert 0 < int(first) == int(last)


def test_a_tensor_left_on_the_host_is_refused(box):
    text = faulty(box, device=GPU).run(env={"FAULT": "host 0 1"}, status=1).text
    assert "all tensors to be on the same device" in text
