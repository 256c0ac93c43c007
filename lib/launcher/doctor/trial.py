"""One rank of `dtrain doctor`'s trial job. Rank 0 prints what it finds, a fact to a line."""

import datetime
import os
import platform


def tell(subject: str, text: str) -> None:
    if os.environ["RANK"] == "0":
        print(f"fact {subject} {text}")


def main() -> None:
    tell("python", platform.python_version())
    import torch
    import torch.distributed as dist

    tell(
        "torch",
        f"{torch.__version__}, " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"),
    )
    has_nccl = dist.is_nccl_available()
    if has_nccl:
        tell("nccl", ".".join(map(str, torch.cuda.nccl.version())))
    on_gpus = has_nccl and torch.cuda.device_count() >= 2
    dist.init_process_group("nccl" if on_gpus else "gloo", timeout=datetime.timedelta(seconds=30))
    value = torch.tensor([dist.get_rank() + 1.0], device=f"cuda:{dist.get_rank()}" if on_gpus else "cpu")
    dist.all_reduce(value)
    if value.item() != 3:
        raise ArithmeticError(f"1 + 2 came out as {value.item()}")
    dist.destroy_process_group()
    tell("all-reduce", "NCCL" if on_gpus else "Gloo")


main()
