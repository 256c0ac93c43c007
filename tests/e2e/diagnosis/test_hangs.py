"""Waits that are no failure, and what dtrain says about them."""

import re

from diagnosis.faults import WORKERS
from harness import eventually, free_port

TRAIN = WORKERS / "train.py"
PATIENT = {"PATIENT": 1}


def test_a_long_wait_is_told_once_and_the_job_succeeds(box):
    job = box.start("launch", "--nproc-per-node", 3, "--hang-warning", 2, TRAIN, "busy", 0)
    job.expect(r"ranks 1-2 waited .* in all_reduce \(collective 4\) for rank 0")
    job.expect(r"in work_until_released")
    stacks = box.run("status", "--stacks", status=0).stdout
    assert "ranks 1-2: waiting in all_reduce" in stacks
    assert re.search(r"rank 0: running.*work_until_released", stacks, re.DOTALL)
    (box.folder / "release").touch()
    assert job.wait() == 0
    assert job.output.count("ranks have been waiting") == 1
    assert box.report()["attempts"][0]["root_cause"] is None


def test_ranks_that_finish_at_different_times_succeed(box):
    script = box.write(
        "uneven.py",
        """
        import pathlib, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))
        while dist.get_rank() == 0 and not pathlib.Path("release").exists():
            time.sleep(0.01)
        print("finished")
        """,
    )
    job = box.start("launch", "--nproc-per-node", 2, script)
    job.expect("finished")
    eventually(lambda: [worker["state"] for worker in box.status()["workers"]].count("running") == 1)
    (box.folder / "release").touch()
    assert job.wait() == 0
    assert box.report()["attempts"][0]["root_cause"] is None


def test_the_hang_timeout_ends_a_hang_even_if_the_rank_holds_the_gil(box):
    box.launch("--nproc-per-node", 2, "--hang-timeout", 3, TRAIN, "gil", 1, env=PATIENT, status=1)
    attempt = box.report()["attempts"][0]
    assert (attempt["root_cause"]["kind"], attempt["root_cause"]["ranks"]) == ("hang", [1])
    assert "hold_the_gil" in attempt["root_cause"]["traceback"]
    assert "_dtrain_probe" not in attempt["root_cause"]["traceback"]
    assert attempt["victims"] == [0]


def test_a_rank_that_waits_for_a_receive_is_not_the_one_that_hangs(box):
    script = box.write(
        "pipeline.py",
        """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        data, rank = torch.ones(1), dist.get_rank()
        if rank < 2:
            dist.send(data, 1) if rank == 0 else dist.recv(data, 0)
        if rank == 0:
            time.sleep(600)
        dist.irecv(data, rank - 1).wait()
        """,
    )
    box.launch("--nproc-per-node", 3, "--hang-timeout", 5, script, status=1)
    cause = box.report()["attempts"][0]["root_cause"]
    assert (cause["kind"], cause["ranks"]) == ("hang", [0])


def test_ranks_that_all_receive_are_a_deadlock(box):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.recv(torch.ones(1), 1 - dist.get_rank())
    """
    box.launch("--nproc-per-node", 2, "--hang-timeout", 5, box.write("listen.py", script), status=1)
    cause = box.report()["attempts"][0]["root_cause"]
    assert (cause["kind"], cause["ranks"]) == ("hang", [0, 1])
    assert "Each recv needs its send" in cause["hint"]


def test_an_exception_that_a_barrier_holds_back_is_the_cause(box):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        try:
            assert dist.get_rank() == 0, "corrupt shard 17"
            dist.all_reduce(torch.ones(1))
        finally:
            dist.barrier()
    """
    box.launch("--nproc-per-node", 2, "--hang-timeout", 5, box.write("tidy.py", script), status=1)
    cause = box.report()["attempts"][0]["root_cause"]
    assert (cause["kind"], cause["ranks"]) == ("exception", [1])
    assert cause["message"] == "AssertionError: corrupt shard 17"


def test_a_job_that_is_stopped_in_a_hang_still_names_it(box):
    job = box.start("launch", "--nproc-per-node", 2, "--hang-warning", 2, TRAIN, "busy", 1)
    job.expect("for rank 1")
    box.run("stop", status=0)
    assert job.wait() == 143
    attempt = box.report()["attempts"][0]
    assert (attempt["root_cause"], attempt["waiting"]["ranks"]) == (None, [1])
    assert "work_until_released" in box.run("inspect").stdout


def test_an_overwritten_port_is_named_long_before_the_clients_timeout(box):
    environment = PATIENT | {"UNUSED_PORT": free_port()}
    job = box.start("launch", "--nproc-per-node", 1, "--hang-warning", 1, TRAIN, "port", 0, env=environment)
    job.expect(f"changed MASTER_PORT from \\d+ to {environment['UNUSED_PORT']}")


def test_collectives_that_only_a_hook_records_are_seen(box):
    """As NCCL's are from PyTorch 2.16. This backend runs on the CPU, and its all_reduce never returns."""
    script = box.write(
        "hooked.py",
        """
        import threading, torch, torch.distributed as dist
        class Endless(torch._C._distributed_c10d.Backend):
            def getBackendName(self):
                return "nccl-like"
            def allreduce(self, tensors, options):
                threading.Event().wait()
        dist.Backend.register_backend("endless", lambda store, rank, size, timeout: Endless(rank, size), devices=["cpu"])
        dist.init_process_group("endless")
        dist.all_reduce(torch.ones(1)) if dist.get_rank() == 0 else threading.Event().wait()
        """,
    )
    job = box.start("launch", "--nproc-per-node", 2, "--hang-warning", 1, script)
    job.expect(r"rank 0 waited .* in all_reduce \(collective 1\) for rank 1")
