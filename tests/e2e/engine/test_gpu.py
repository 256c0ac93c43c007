"""The CUDA and NCCL path. scripts/cuda runs these; they skip without a GPU."""

import json
import os
import signal

import numpy as np
import pytest
import torch
from harness import eventually
from jobs import NOISY, Job, assert_close, conv, layer, linear, sequential
from reference import Reference

GPUS = torch.cuda.device_count()
ON_GPU = {"train": {"device": "cuda"}}
EXACT = {"NVIDIA_TF32_OVERRIDE": 0}

pytestmark = pytest.mark.skipif(GPUS == 0, reason="there is no GPU, or this PyTorch was built without CUDA")
two_gpus = pytest.mark.skipif(GPUS < 2, reason="it needs two GPUs")


@pytest.mark.parametrize(
    ("train", "tolerance"),
    [
        ({"micro_batch_size": 3, "clip_grad_norm": 0.5}, 1e-4),
        ({"cuda_graph": True}, 1e-4),
        ({"precision": "bf16"}, 2e-2),
        ({"precision": "fp16", "scaler": {"init_scale": 1e13, "backoff_factor": 1e-5}}, 5e-3),
    ],
)
def test_one_gpu_agrees_with_pytorch(box, train, tolerance):
    job = Job(box, ON_GPU, train=train, scheduler=layer("OneCycleLR", max_lr=0.05))
    Reference(job).train().assert_matches(job.run(env=EXACT), tolerance)


@pytest.mark.parametrize("train", [{}, {"cuda_graph": True}, {"precision": "bf16"}])
def test_a_killed_job_resumes_to_the_same_bits(box, train):
    job = Job(box, NOISY, ON_GPU, train={"epochs": 300, **train}, checkpoint={"every_steps": 7})
    unbroken = job.run(output="unbroken")
    running = job.start(flags=["--max-restarts", 1])
    eventually(job.output().checkpoints)
    os.kill(box.status()["workers"][0]["pid"], signal.SIGKILL)
    assert running.wait() == 0
    assert "Resuming from the checkpoint" in running.output
    assert job.output().bits() == unbroken.bits()


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_batch_norm_s_statistics_are_pytorch_s(box, cuda_graph):
    norm = layer("BatchNorm2d", num_features=4, momentum=None)
    model = sequential(conv(3, 4, bias=False), norm, layer("Flatten"), linear(144, 4))
    job = Job(box, ON_GPU, model=model, optimizer={"lr": 0.01}, train={"cuda_graph": cuda_graph})
    Reference(job).train().assert_matches(job.run(env=EXACT))


def test_a_language_model_trains_scores_and_predicts(box):
    text = np.random.default_rng(0).integers(7, size=101)
    text.astype(np.uint16).tofile(box.folder / "text.bin")
    source = layer("tokens", file="text.bin", dtype="uint16", sequence_length=5)
    model = sequential(layer("Embedding", num_embeddings=7, embedding_dim=4), linear(4, 7))
    job = Job(
        box, ON_GPU, data={"train": source | {"shuffle": False}, "eval": source}, model=model, output="out"
    )
    pair = tuple(torch.tensor(text[start : start + 100]).view(20, 5) for start in (0, 1))
    reference = Reference(job, dict.fromkeys(["train", "eval"], pair), class_axis=2).train()
    reference.assert_matches(job.run(env=EXACT))

    scored = json.loads(box.run("eval", "--json", "job.json", status=0).stdout)
    assert scored["perplexity"] == pytest.approx(reference.evaluations[-1]["perplexity"], rel=1e-3)
    np.save(box.folder / "prompts.npy", pair[0])
    box.run("predict", "job.json", "prompts.npy", "-o", "logits.npy", status=0)
    np.testing.assert_allclose(np.load(box.folder / "logits.npy"), reference.values["model"], atol=1e-3)


@two_gpus
@pytest.mark.parametrize("shard", ["none", "optimizer", "gradients"])
def test_nccl_agrees_with_pytorch(box, shard):
    job = Job(
        box, ON_GPU, optimizer=layer("AdamW"), parallel={"shard": shard, "ddp": {"bucket_cap_mb": 0.0002}}
    )
    Reference(job).train().assert_matches(job.run(ranks=2, env=EXACT))


@two_gpus
def test_a_survivor_aborts_nccl_and_goes_on(box):
    job = Job(box, NOISY, ON_GPU, train={"epochs": 1000})
    unbroken = job.run(ranks=2, output="unbroken")
    running = job.start(ranks=2, flags=["--max-restarts", 1])
    running.expect("step 10/")
    os.kill(box.status()["workers"][0]["pid"], signal.SIGKILL)
    assert running.wait() == 0
    assert "from the memory of rank 1" in running.output
    assert_close(job.output().weights(), unbroken.weights(), 1e-2)
