"""kept/ is what this left when told to stop, and kept.txt is how it ends when it is not stopped."""

import sys

import dtrain
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
replica = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 2))
sharded = fully_shard(torch.nn.Linear(2, 3))
optimizer = torch.optim.SGD([{"params": each.parameters()} for each in (replica, sharded)], 0.1, momentum=0.9)
totals = {"seen": []}
state = dtrain.State(sys.argv[1], replica=replica, sharded=sharded, optimizer=optimizer, totals=totals)
print("resumed after", state.step)
for batch in state.batches(torch.utils.data.DataLoader(range(5), shuffle=True)):
    sharded(replica(batch * torch.rand(1))).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    totals["seen"].append(batch.item())
    state.commit(force=True)
    if state.step == 3 and "stop" in sys.argv:
        break
print("rank", dist.get_rank(), totals, f"{sharded.weight.full_tensor().sum().item():.3f}")
dist.destroy_process_group()
