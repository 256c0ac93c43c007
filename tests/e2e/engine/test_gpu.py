"""The CUDA and NCCL path. scripts/cuda runs these; they skip without a GPU."""

import os
import signal

import pytest
import torch
from harness import eventually
from jobs import NOISY, Job, assert_close, layer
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
