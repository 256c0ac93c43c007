"""A plain PyTorch DDP script, which knows nothing of dtrain. `--fail RANK` makes that rank raise."""

import argparse

import torch
import torch.distributed as dist


def read_shard(number: int, corrupt: bool) -> tuple[torch.Tensor, torch.Tensor]:
    if corrupt:
        raise ValueError(f"corrupt shard {number}")
    inputs = torch.randn(32, 4)
    return inputs, inputs.sum(dim=1, keepdim=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fail", type=int, metavar="RANK")
    failing_rank = parser.parse_args().fail

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, 41):
        inputs, targets = read_shard(step, corrupt=step == 17 and rank == failing_rank)
        loss = (model(inputs) - targets).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
