"""The launcher beside a real GPU. scripts/gpu-tests runs these; they skip without one."""

import os
import signal
import sys

import pytest
import torch
from harness import eventually
from nodes import spares_of

GPUS = torch.cuda.device_count()

pytestmark = pytest.mark.skipif(GPUS == 0, reason="there is no GPU, or this PyTorch was built without CUDA")

# Every rank uses the first GPU, which NCCL allows only one of them.
TRAIN = """
    import os, sys, time
    import torch, torch.distributed as dist
    backend, fault = sys.argv[1:]
    print("attempt", os.environ["DTRAIN_ATTEMPT"], "has a context:", torch.cuda.is_initialized())
    dist.init_process_group(backend)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(8, 4).cuda())
    last = dist.get_rank() == dist.get_world_size() - 1
    for step in range(1_000_000):
        failing = fault if last and step == 3 else None
        if failing == "memory":
            torch.empty(1 << 42, device="cuda")
        if failing == "hang":
            time.sleep(1000)
        model(torch.tensor([99 if failing == "index" else 1], device="cuda")).sum().backward()
        torch.cuda.synchronize()
        if step == 0 and last:
            print("stepped", os.getpid())
"""


def test_gpus_are_counted_as_cuda_counts_them(box):
    show = ("--nproc-per-node", "gpu", "--no-python", "sh", "-c", "echo $WORLD_SIZE")
    assert box.launch(*show).stdout.split() == [str(GPUS)] * GPUS
    first = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    assert box.launch(*show, env={"CUDA_VISIBLE_DEVICES": first}).stdout.split() == ["1"]
    assert "no GPU is visible" in box.launch(*show, env={"CUDA_VISIBLE_DEVICES": ""}, status=2).stderr


def test_the_doctor_finds_the_gpu_and_nccl(box):
    findings = box.run("doctor").stdout
    assert f"GPU 0 ({torch.cuda.get_device_name(0)}): " in findings
    assert ".".join(map(str, torch.cuda.nccl.version())) in findings


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
@pytest.mark.parametrize(
    ("fault", "kinds", "words"),
    [
        ("memory", ["out-of-memory"], "CUDA out of memory"),
        (
            "index",
            ["exception", "signal"],
            "device-side assert",
        ),  # Gloo's thread may meet it first, and abort.
    ],
)
def test_a_real_cuda_error_is_blamed_on_its_rank(box, backend, ranks, fault, kinds, words):
    box.launch("--nproc-per-node", ranks, box.write("train.py", TRAIN), backend, fault, status=None)
    cause = box.report()["attempts"][0]["root_cause"]
    assert cause["kind"] in kinds and cause["ranks"] == [ranks - 1]
    assert words in cause["message"] and cause["hint"]


def test_a_hang_is_blamed_on_its_rank(box):
    script = box.write("train.py", TRAIN)
    box.launch("--nproc-per-node", 2, "--hang-timeout", 20, script, "gloo", "hang", status=1)
    cause = box.report()["attempts"][0]["root_cause"]
    assert (cause["kind"], cause["ranks"]) == ("hang", [1])


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_a_spare_leaves_the_gpu_alone_and_then_trains_on_it(box, backend, ranks):
    def has_opened_gpu(pid):
        links = (os.readlink(f"/proc/{pid}/fd/{fd}") for fd in os.listdir(f"/proc/{pid}/fd"))
        return any(link.startswith("/dev/nvidia") for link in links)

    flags = ("--nproc-per-node", ranks, "--max-restarts", 1)
    job = box.start(
        "launch", *flags, box.write("train.py", TRAIN), backend, "none", env={"LOGLEVEL": "DEBUG"}
    )
    job.expect("the spares are ready")
    worker = int(job.expect(r"stepped (\d+)")[0])
    spares = spares_of(box, job)
    assert len(spares) == ranks and has_opened_gpu(worker) and not any(map(has_opened_gpu, spares))
    os.kill(worker, signal.SIGKILL)
    job.expect(r"stepped (\d+)", 2)
    assert box.status()["warm"], job.output  # Not always those spares: a late import loads new ones.
    eventually(lambda: job.output.count("attempt 1 has a context: False") == ranks)


def test_nvml_shows_the_gpu_and_who_else_holds_its_memory(box):
    hold = "import sys, time, torch; kept = torch.empty(3 << 30, dtype=torch.uint8, device='cuda'); print('held', flush=True)\n"
    other = box.start(box.write("other.py", hold + "time.sleep(1000)"), program=sys.executable)
    other.expect("held")
    flags = ("--max-restarts", 1, box.write("train.py", TRAIN), "nccl", "none")
    job = box.start("launch", *flags)
    worker = int(job.expect(r"stepped (\d+)")[0])
    eventually(
        lambda: any(
            f"(pid {other.pid}) holds 3" in each for gpu in box.status()["gpus"] for each in gpu["others"]
        )
    )
    (gpu,) = box.status()["gpus"]
    assert gpu["name"] == torch.cuda.get_device_name(0) and 10 < gpu["celsius"] < 100
    assert 3 << 30 < gpu["memory_used_bytes"] < gpu["memory_bytes"]
    assert not any(f"(pid {worker})" in each for each in gpu["others"])
    os.kill(worker, signal.SIGKILL)
    job.expect(rf"\(pid {other.pid}\) holds .* of GPU 0, and is no part of this job")
    job.expect(r"stepped (\d+)", 2)
    assert box.report()["attempts"][0]["root_cause"]["kind"] == "signal"


def test_sends_over_nccl_are_not_counted_as_collectives(box):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        values = torch.ones(2, device="cuda")
        for _ in range(5):
            dist.all_reduce(values)
        dist.batch_isend_irecv([dist.P2POp(dist.isend, values[:1], 0), dist.P2POp(dist.irecv, values[1:], 0)])[0].wait()
        torch.cuda.synchronize()
    """
    box.launch(box.write("train.py", script))
    (collective,) = box.report()["attempts"][0]["nodes"][0]["ranks"][0]["sample"]["collectives"]
    assert collective["sequence"] == 5
