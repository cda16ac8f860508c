"""Hand off to gloo and train with DDP. Start `rdzv-server`, then run `python examples/ddp.py 4` in four terminals."""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rdzv
from rdzv.handoff.torch import init_process_group

size = int(sys.argv[1]) if len(sys.argv) > 1 else 1

with rdzv.join("ddp", size=size) as group:
    init_process_group(group, "gloo")

    total = torch.tensor([group.rank + 1.0])
    dist.all_reduce(total)

    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    model = DistributedDataParallel(layer)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    # Each rank pulls the weight towards its own target, so one step lands on their mean.
    loss = (model(torch.ones(1)) - (group.rank + 1)).square().sum()
    loss.backward()
    optimizer.step()

    print(f"rank {group.rank}: sum {total.item():g}, weight {layer.weight.item():g}")

dist.destroy_process_group()
