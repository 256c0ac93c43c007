"""Kept state is whole, finite and of this model, or it is refused."""

import json
import os
import re
import shutil
import signal
import sys

import pytest
import torch
from harness import ROOT, eventually, variant
from safetensors import safe_open

HEAD = """
import os, signal, sys
import torch, torch.distributed as dist
import dtrain
attempt, rank = int(os.environ.get("DTRAIN_ATTEMPT", 0)), int(os.environ.get("RANK", 0))
def die():
    os.kill(os.getpid(), signal.SIGKILL)
def say(*words):
    print(" ".join(map(str, words)) + "\\n", end="", flush=True)
"""


def write(box, body):
    return box.write("train.py", HEAD + box.write("body.txt", body).read_text())


def launch(box, *arguments, ranks=1, restarts=0, **options):
    flags = ("--nproc-per-node", ranks, "--max-restarts", restarts, "--restart-backoff", 0)
    result = box.launch(*flags, "train.py", *arguments, **options)
    return result.stdout + result.stderr


def alone(box, *arguments, status=0):
    """Runs it without a launcher."""
    shutil.copytree(ROOT / "lib/python/dtrain", box.folder / "dtrain", dirs_exist_ok=True)
    result = box.run("train.py", *arguments, program=sys.executable, status=status)
    return result.stdout + result.stderr


def test_values_come_back_as_they_were_and_the_folder_opens_without_dtrain(box):
    body = """
        import collections, pathlib, numpy
        def make():
            return {
                "plain": [None, True, 3**50, -0.0, float("inf"), "\\u2603\\udcff", b"\\0"], 7: (1, [2, {3}]),
                "counter": collections.Counter({5: 2}), "deque": collections.deque([1], 4), "path": pathlib.Path("a b"),
                "numpy": [numpy.arange(6).reshape(2, 3).T, numpy.float32(0.1)], "types": [torch.bfloat16, torch.device("cpu")],
                "tensors": [torch.arange(24).reshape(1, 2, 3, 4).to(kind, memory_format=torch.channels_last)
                            for kind in (torch.bool, torch.bfloat16, torch.float64, torch.int8, torch.complex64)],
                "odd": [torch.empty(0, 3), torch.tensor(2.5), torch.arange(9)[1::3], torch.tensor([-torch.inf])],
            }
        values = make()
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[1].weight = model[0].weight
        generator = torch.Generator()
        if attempt:
            values.clear()
        state = dtrain.State("kept", values=values, model=model, generator=generator, scaler=None)
        if not attempt:
            generator.manual_seed(7)
            torch.nn.init.constant_(model[0].weight, 3)
            state.commit(force=True)
            die()
        assert repr(values) == repr(make()) and generator.initial_seed() == 7
        assert values["tensors"][2].stride() == make()["tensors"][2].stride()
        say("restored", state.step)
    """
    write(box, body)
    assert "restored 1" in launch(box, restarts=1)
    (file,) = box.folder.glob("kept/step-000000001-*/rank-0-of-1.safetensors")
    with safe_open(file, "pt") as part:
        assert part.metadata()["dtrain_format"] == "1"
        assert torch.equal(part.get_tensor("model.0.weight"), torch.full((2, 2), 3.0))
        assert "model.1.weight" not in part.keys()  # noqa: SIM118


def test_a_kill_in_the_middle_of_a_commit_leaves_the_last_one(box):
    body = """
        import ctypes
        values = {name: torch.zeros(1000) for name in "abc"}
        state = dtrain.State(values=values)
        say("restored", state.step, {number for each in values.values() for number in each.tolist()})
        copy, copies = ctypes.memmove, []
        def copy_then_die(*arguments):
            copy(*arguments)
            copies.append(1)
            if len(copies) == 2:
                die()
        while state.step < 4:
            for each in values.values():
                each += 1
            if (attempt, rank, state.step) == (0, 1, 3):
                ctypes.memmove = copy_then_die
            state.commit(force=True)
    """
    write(box, body)
    assert launch(box, ranks=2, restarts=1).count("restored 3 {3.0}") == 2


@pytest.mark.parametrize("run", [launch, variant(alone)])
def test_state_that_is_not_finite_never_replaces_state_that_is(box, run):
    body = """
        model = torch.nn.Linear(5, 1).to(torch.bfloat16)
        state = dtrain.State("kept", model=model)
        say("restored", state.step, bool(model.weight.isfinite().all()))
        state.commit(force=True)
        model.weight.data[0, 4] = torch.nan
        state.commit(force=True)
    """
    write(box, body)
    assert "model.weight is not finite, so the state of step 1 stays" in run(box)
    assert "restored 1 True" in run(box)


def test_a_folder_that_does_not_fit_is_refused_and_left_alone(box):
    body = """
        def attempt_with(**objects):
            try:
                dtrain.State("kept", **objects).commit(force=True)
            except dtrain.StateError as error:
                say(error)
        def adam(model):
            return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
        if sys.argv[1] == "make":
            attempt_with(**adam(torch.nn.Linear(4, 2)))
        else:
            attempt_with(**adam(torch.nn.Linear(5, 2)))
        if sys.argv[1] == "all":
            attempt_with(**adam(torch.nn.Linear(4, 2, bias=False)))
            attempt_with(model=(model := torch.nn.Linear(4, 2)))
            attempt_with(model=model, optimizer=torch.optim.SGD(model.parameters()))
            attempt_with(model=model, optimizer=3)
            attempt_with(model=model, optimizer={"log": sys.stdout})
            (file,) = __import__("glob").glob("kept/*/rank-0*")
            whole = open(file, "rb").read()
            for damaged in (whole[:-1], whole.replace(b'"dtrain_format":"1"', b'"dtrain_format":"2"')):
                open(file, "wb").write(damaged)
                attempt_with(**adam(model))
            open(file, "wb").write(whole)
    """

    def files():
        return {path: path.read_bytes() for path in box.folder.glob("kept/*/*")}

    write(box, body)
    launch(box, "make")
    before = files()
    assert "is of another model: model.weight has the shape [2, 4], and here [2, 5]" in launch(box, "one")
    output = alone(box, "all")
    for message in (
        "this job has no model.bias",
        "it has model, optimizer, and this job has model.",
        "optimizer was another kind of optimizer",
        "cannot keep optimizer, of type int",
        "cannot keep optimizer.log, of type TextIOWrapper",
        "is damaged (it is cut short)",
        "is in format 2",
    ):
        assert message in output
    assert files() == before
    next(box.folder.glob("kept/*/shared-*")).unlink()
    assert "lacks a shared part. Bring that back" in launch(box, "make")


def test_a_resize_restores_replicas_and_dtensors_and_names_the_rest(box):
    body = """
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        sharded = fully_shard(torch.nn.Linear(3, 5))
        plain = torch.nn.Linear(2, 2)
        replica = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)))
        optimizer = torch.optim.Adam([{"params": each.parameters()} for each in (sharded, replica)])
        own = {"number": torch.tensor(rank if sys.argv[1] == "differing" else 0)}
        state = dtrain.State(sys.argv[1], sharded=sharded, replica=replica, optimizer=optimizer, own=own)
        if state.step == 0:
            inputs = torch.rand(4, 3) + rank
            (sharded(inputs).square().sum() + replica(inputs).exp().sum()).backward()
            optimizer.step()
            state.commit(force=True)
        tensors = [*sharded.parameters(), *replica.state_dict().values(), *(t for each in optimizer.state.values() for t in each.values())]
        whole = [getattr(each, "full_tensor", each.detach)().tolist() for each in tensors]
        if rank == 0:
            say("whole", whole)
        dist.destroy_process_group()
    """
    write(box, body)
    before, after = (re.findall("whole .*", launch(box, "alike", ranks=ranks)) for ranks in (3, 2))
    assert before == after != []
    launch(box, "differing", ranks=2)
    assert "cannot restore own.number on another number of ranks" in launch(box, "differing", status=1)


@pytest.mark.parametrize("scale", [variant(0), 1])
def test_replicas_are_kept_once_unless_they_differ(box, scale):
    body = """
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(100, 100))
        state = dtrain.State("kept", model=model)
        if attempt:
            say("rank", rank, "has", model.module.bias[1].item())
        else:
            state.commit(force=True)
            dist.barrier()
            model.module.bias.data[1] = rank * int(sys.argv[1])
            state.commit(force=True)
            dist.barrier()
            die()
    """
    write(box, body)
    assert f"rank 1 has {scale}.0" in launch(box, scale, ranks=2, restarts=1)
    shared = (file for file in box.folder.glob("kept/*/*") if "shared" in file.name)
    assert sum(file.stat().st_size // 40_000 for file in shared) == 1 - scale


def test_batches_go_on_without_loading_what_they_skip(box):
    body = """
        import itertools, random
        from torch.utils.data import DataLoader, IterableDataset
        loaded = []
        class Data:
            def __len__(self): return 12
            def __getitem__(self, index):
                loaded.append(index)
                return index + random.random()
        class Stream(IterableDataset):
            def __iter__(self): return (random.random() for _ in range(7))
        class Counter:
            at = 0
            def __iter__(self):
                while self.at < 6:
                    self.at += 1
                    loaded.append(self.at)
                    yield torch.tensor([self.at])
                self.at = 0
            def state_dict(self): return {"at": self.at}
            def load_state_dict(self, state): self.at = state["at"]
        LOADERS = {
            "shuffled": lambda: DataLoader(Data(), 2, shuffle=True),
            "generator": lambda: DataLoader(Data(), 2, shuffle=True, generator=torch.Generator().manual_seed(1)),
            "unbatched": lambda: DataLoader(Data(), None, shuffle=True),
            "stream": lambda: DataLoader(Stream(), 2),
            "stateful": Counter,
        }
        def run(folder, make, stop=None):
            torch.manual_seed(0), random.seed(0), loaded.clear()
            state, loader, seen = dtrain.State(folder), make(), []
            for epoch in range(state.epoch, 3):
                for batch in state.batches(loader, epochs=epoch + 1):
                    seen.append((torch.as_tensor(batch).tolist(), torch.rand(1).item()))
                    state.commit(force=len(seen) == stop)
                    if len(seen) == stop:
                        return seen
                    if folder and "break" in folder and state.step % 4 == 0:
                        break
            return seen
        for name, make in LOADERS.items():
            whole = run(None, make)
            for stop in range(1, len(whole) + 1):
                first, rest = run(f"{name}{stop}", make, stop), run(f"{name}{stop}", make)
                assert first + rest == whole, (name, stop)
                assert len(loaded) <= len(rest) * (2 if name in ("shuffled", "generator") else 1), (name, stop)
        shuffled = LOADERS["shuffled"]
        assert run("break", shuffled, 9) + run("break", shuffled) == run("unbroken break", shuffled)
        for name in ("first", "again"):
            say(name, len(list(dtrain.State("ended").batches(Counter()))))
        state = dtrain.State()
        for _ in range(2):
            list(state.batches([1, 2]))
    """
    write(box, body)
    output = alone(box, status=1)
    assert "first 6\nagain 0" in output
    assert "StateError: batches() was asked for 1 epochs in all, and 1 are done" in output


def test_the_last_commit_reaches_the_folder_unless_the_model_has_changed_since(box):
    body = """
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        state = dtrain.State("kept", model=model, optimizer=optimizer)
        say("restored", state.step, model.bias.item() == state.step)
        for _ in range(50):
            torch.nn.init.constant_(model.bias, state.step + 1)
            state.commit()
        if sys.argv[1:]:
            torch.nn.init.zeros_(model.bias)
    """
    write(box, body)
    launch(box, ranks=2)
    assert "restored 50 True" in launch(box, "change", ranks=2)
    assert re.search(r"restored \d+ True", launch(box, ranks=2))


BIG = """
    weights = {"all": torch.ones(60 << 20)}
    state = dtrain.State(*sys.argv[1:], weights=weights)
    say("restored", state.step)
    while state.step < 3:
        state.commit(force=True)
    if not attempt:
        die()
"""


def test_memory_that_is_not_there_is_not_taken(box, memory_limit):
    write(box, BIG)
    limit = memory_limit(750)
    output = launch(box, restarts=1, **limit)
    assert "the state cannot be kept: two copies of it" in output
    output = launch(box, "kept", restarts=1, **limit)
    assert "memory is short, so state is kept in" in output
    assert "restored 3" in output


def test_numbers_reach_status_and_the_report(box):
    body = """
        dtrain.log(loss=torch.tensor([0.25], requires_grad=True) * 2, accuracy=1, ratio=float("nan"))
        try:
            dtrain.log(loss=torch.ones(2))
        except TypeError as error:
            say(error)
        signal.pause()
    """
    job = box.start("launch", write(box, body))
    job.expect("dtrain.log: loss is not a single number")
    values = eventually(lambda: box.status()["workers"][0].get("values"))
    assert values == {"loss": 0.5, "accuracy": 1, "ratio": None}
    assert "step 1, loss 0.5, accuracy 1, ratio not finite" in box.run("status").stdout
    job.signal(signal.SIGTERM)
    job.wait()
    assert json.dumps(box.report()["losses"]).count("0.5") == 1


def test_a_copy_that_overlaps_training_is_of_the_commit_or_is_dropped(box):
    body = """
        import ctypes, threading
        model = torch.nn.ParameterDict({name: torch.zeros(1 << 16) for name in ("trained", "touched")})
        optimizer = torch.optim.SGD([model["trained"]], lr=1)
        model["trained"].grad = -torch.ones(1 << 16)
        state = dtrain.State(model=model, optimizer=optimizer)
        say("restored", state.step, model["trained"].unique().item(), model["touched"][7].item())
        # A late copy starts only once the pass is over, so it always sees what that has written.
        copy, passed = ctypes.memmove, threading.Event()
        def copy_after_pass(*arguments):
            if threading.current_thread() is not threading.main_thread():
                passed.wait()
            copy(*arguments)
        ctypes.memmove = copy_after_pass
        def one_pass():
            model["touched"].data[7] += 1
            passed.set()
        while not attempt:
            optimizer.step(closure=one_pass)
            passed.clear()
            state.commit()
    """
    job = box.start("launch", "--max-restarts", 1, write(box, body), env={"LOGLEVEL": "DEBUG"})
    job.expect("model.touched changed while it was copied")
    job.expect("kept the state of step")
    os.kill(box.status()["workers"][0]["pid"], signal.SIGKILL)
    assert job.wait() == 0
    step, trained, touched = re.findall(r"restored (\d+) (\S+) (\S+)", job.output)[1]
    assert 1 < int(step) == float(trained) == float(touched)
    assert job.output.count("changed while") == 1
