"""PyTorch's side of bench_engine.py. It prints one JSON value.

usage: engine_peer.py {steps,many-steps,all-reduce,save,load} REQUEST_JSON
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "e2e" / "engine"))

from torch_models import build_model  # noqa: E402

DEVICE = (
    torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if torch.cuda.is_available()
    else torch.device("cpu")
)


def seconds_each(times, work):
    start = time.perf_counter()
    for _ in range(times):
        work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / times


def build(spec):
    if spec.get("depth") != 50:
        return build_model(spec)
    import torchvision

    return torchvision.models.resnet50()


def make_step(spec, shape, batch, variant):
    """One step of a DDP script whose batches are already floats in memory."""
    tuned = variant != "default"
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = build(spec).to(DEVICE, memory_format=layout)
    model = DistributedDataParallel(model, gradient_as_bucket_view=tuned)
    optimizer = torch.optim.AdamW(model.parameters(), fused=tuned or None)
    forward = torch.compile(model, dynamic=False) if variant == "compiled" else model
    inputs = torch.rand(8, batch, *shape, device=DEVICE)
    batches = [
        (some.contiguous(memory_format=layout), torch.randint(10, (batch,), device=DEVICE)) for some in inputs
    ]

    def step():
        batches.append(batches.pop(0))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(forward(batches[0][0]), batches[0][1]).backward()
        optimizer.step()

    return step


def time_steps(request):
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    if not dist.is_initialized():
        dist.init_process_group()
    results = {}
    for variant in request["variants"]:
        step = make_step(request["model"], request["shape"], request["batch"], variant)
        step()
        if dist.get_rank() == 0:
            print("first step", flush=True)
        seconds_each(2, step)
        results[variant] = sorted(seconds_each(request["steps"], step) for _ in range(5))[2]
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return results | {"memory": int(status["VmHWM"].split()[0]) / 1024}


def time_all_reduce(sizes):
    dist.init_process_group("gloo")
    results = []
    for size in sizes:
        tensor = torch.zeros(size // 4)
        seconds_each(2, lambda tensor=tensor: dist.all_reduce(tensor))
        results.append(
            seconds_each(min(max((64 << 20) // size, 5), 200), lambda tensor=tensor: dist.all_reduce(tensor))
        )
    return results


def time_save(spec):
    model = build_model(spec)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.rand(2, 784)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    return sorted(
        seconds_each(1, lambda index=index: torch.save(state, f"saved-{index}.pt")) for index in range(5)
    )[2]


def time_loading(request):
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    folder = datasets.ImageFolder(
        request["root"], transforms.Compose([*steps, transforms.Normalize(0.45, 0.225)])
    )
    loader = torch.utils.data.DataLoader(
        folder, request["batch"], shuffle=True, num_workers=request["threads"], persistent_workers=True
    )
    seconds_each(1, lambda: sum(1 for _ in loader))
    return len(folder) / seconds_each(request["epochs"], lambda: sum(1 for _ in loader))


if __name__ == "__main__":
    measure = {
        "steps": time_steps,
        "many-steps": lambda requests: list(map(time_steps, requests)),
        "all-reduce": time_all_reduce,
        "save": time_save,
        "load": time_loading,
    }[sys.argv[1]]
    result = measure(json.loads(sys.argv[2]))
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(result), flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()
