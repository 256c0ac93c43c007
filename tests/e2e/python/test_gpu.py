"""Python components on a GPU, which two ranks may share."""

import os

import pytest
from harness import ROOT

SHARED = ("--nproc-per-node", 2, "--virtual-local-rank")
ONE_GPU = {"CUDA_VISIBLE_DEVICES": "0,0"}


pytestmark = pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="there is no GPU")


@pytest.mark.parametrize("shard", ["none", "gradients", "parameters"])
def test_models_that_are_hard_to_train(box, scripts, shard):
    output = box.launch(*SHARED, scripts / "compare.py", shard, env=ONE_GPU).stdout
    assert output.count("agrees") == 10 and "CUDA" in output


@pytest.mark.parametrize("shard", ["none", "parameters"])
def test_kills_give_the_unbroken_bits(box, scripts, shard):
    for output, kills in (("unbroken", ""), ("broken", "1 7,0 15")):
        box.launch(
            *SHARED, "--max-restarts", 2, scripts / "noisy.py", output, shard, env=ONE_GPU | {"KILLS": kills}
        )
    assert len(box.report()["attempts"]) == 3
    assert len({each.read_bytes() for each in box.folder.glob("*broken/model.safetensors")}) == 1


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_sharded_job_file_over_nccl(box, precision):
    job = (
        ROOT / "configs/python/detector.yaml",
        "output=out",
        "train.epochs=2",
        f"train.precision={precision}",
    )
    output = box.launch(*job, "parallel={shard: parameters, process_group: {backend: nccl}}").stdout
    assert "NCCL" in output
    assert box.run("predict", *job, status=0).stdout.count("boxes") == 16
