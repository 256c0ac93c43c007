"""Python components on a GPU, which two ranks may share, and on its stand-in."""

import os

import pytest
from harness import BUILD, ROOT, variant

needs_gpu = pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="there is no GPU")
STAND_INS = BUILD / "tests/engine"
needs_stand_ins = pytest.mark.skipif(
    not (STAND_INS / "libdtrain_python.so").exists(), reason="they are not packed"
)


@pytest.fixture(
    params=[pytest.param("cuda", marks=needs_gpu), pytest.param("stand-in", marks=needs_stand_ins)]
)
def two_ranks(request, box, scripts):
    """The flags that start them."""
    if request.param == "cuda":
        box.env["CUDA_VISIBLE_DEVICES"] = "0,0"
        return ("--nproc-per-node", 2, "--virtual-local-rank")
    box.env |= {"STAND_IN_GPUS": 2, "STAND_IN_ENGINE": STAND_INS}
    return ("--nproc-per-node", 2)


@pytest.mark.parametrize("shardings", [("none", "parameters"), variant(("optimizer", "gradients"))])
def test_models_that_are_hard_to_train(box, scripts, two_ranks, shardings):
    output = box.launch(*two_ranks, scripts / "compare.py", *shardings).stdout
    assert output.count("agrees") == 5 * 2 * 2 and "CPU" not in output


def test_ranks_that_call_different_blocks_save_nothing(box, scripts, two_ranks):
    assert (
        "the ranks call different blocks" in box.launch(*two_ranks, scripts / "skipping.py", status=1).stderr
    )
    assert not list(box.folder.glob("out/**/*.safetensors"))


@pytest.mark.parametrize("shard", [variant("none"), "parameters"])
def test_kills_give_the_unbroken_bits(box, scripts, two_ranks, shard):
    for output, kills in (("unbroken", ""), ("broken", "1 6,0 3")):
        box.launch(
            *two_ranks, "--max-restarts", 2, scripts / "noisy.py", output, shard, 5, env={"KILLS": kills}
        )
    assert len(box.report()["attempts"]) == 3
    assert len({each.read_bytes() for each in box.folder.glob("*broken/model.safetensors")}) == 1


@needs_gpu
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
