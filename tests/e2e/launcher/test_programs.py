"""Programs that know nothing of dtrain run under it unchanged."""

import pytest
from harness import variant

DDP = """
    import os, signal
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank, restarts = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(10):
        if step == 5 and rank == restarts:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    print("weights", model.module.weight.tolist())
    dist.destroy_process_group()
"""


@pytest.mark.variant
def test_ddp_survives_a_kill_in_each_of_three_attempts(box):
    result = box.launch("--nproc-per-node", 3, "--max-restarts", 3, box.write("ddp.py", DDP))
    weights = result.stdout.splitlines()
    assert len(weights) == 3 and len(set(weights)) == 1
    report = box.report()
    assert (report["outcome"], report["exit_code"]) == ("succeeded", 0)
    causes = [attempt["root_cause"] for attempt in report["attempts"]]
    assert [cause and (cause["kind"], cause["ranks"]) for cause in causes] == [
        ("signal", [0]),
        ("signal", [1]),
        ("signal", [2]),
        None,
    ]


@pytest.mark.parametrize("script", ["test_script", variant("test_ops"), variant("test_sync")])
def test_accelerates_own_tests(box, script):
    module = f"accelerate.test_utils.scripts.{script}"
    # They draw unseeded data, and now and then fail when two gradients that should differ come out alike.
    seeded = "import numpy\nmake = numpy.random.default_rng\nnumpy.random.default_rng = lambda seed=None: make(seed or 0)"
    env = {"ACCELERATE_USE_CPU": "true", "PYTHONPATH": box.write("site/sitecustomize.py", seeded).parent}
    box.launch("--nproc-per-node", 2, "-m", module, env=env)
    assert box.report()["attempts"][0]["world_size"] == 2


@pytest.mark.variant
def test_lightning(box):
    script = """
        import lightning, torch

        class Line(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, x):
                return (self.layer(x) - 2 * x).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.5)

        model = Line()
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=4, logger=False,
                                    enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
        trainer.fit(model, torch.utils.data.DataLoader(torch.linspace(-1, 1, 128)[:, None], batch_size=8))
        print(f"rank {trainer.global_rank} of {trainer.world_size}: {model.layer.weight.item():.2f}")
    """
    result = box.launch("--nproc-per-node", 2, box.write("fit.py", script))
    assert sorted(result.stdout.splitlines()) == ["rank 0 of 2: 2.00", "rank 1 of 2: 2.00"]
