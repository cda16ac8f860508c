"""DDP training that survives restarts and changes of size. It knows nothing of rdzv:

    rdzv run --max-restarts 3 --nproc-per-node 2 -- python examples/elastic_ddp.py CHECKPOINT

Each step shares one fixed global batch among however many workers there are, so the result is the same.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

STEPS, BATCH, STEPS_PER_CHECKPOINT = 60, 48, 5
STEP_SECONDS = 0.03  # stands for the work of a real model
TRUE_WEIGHTS = torch.tensor([2.0, -3.0, 0.5], dtype=torch.float64)


def train_from_checkpoint(checkpoint: Path) -> list[float]:
    rank, size = dist.get_rank(), dist.get_world_size()
    layer = torch.nn.Linear(3, 1, bias=False, dtype=torch.float64)
    torch.nn.init.zeros_(layer.weight)
    # Rank 0 alone reads, so that all agree on the step even while an old rank 0 is still writing.
    saved = [torch.load(checkpoint) if rank == 0 and checkpoint.exists() else (0, layer.state_dict())]
    dist.broadcast_object_list(saved)
    first_step, weights = saved[0]
    layer.load_state_dict(weights)
    print(f"rank {rank} of {size} starts at step {first_step}", flush=True)

    model = DistributedDataParallel(layer)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(first_step, STEPS):
        batch = torch.randn(BATCH, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
        share = batch[rank::size]
        errors = model(share).squeeze(1) - share @ TRUE_WEIGHTS
        optimizer.zero_grad()
        (errors.square().sum() * size / BATCH).backward()  # DDP averages over the workers
        optimizer.step()
        time.sleep(STEP_SECONDS)
        if rank == 0 and (step + 1) % STEPS_PER_CHECKPOINT == 0:
            unfinished = checkpoint.with_suffix(f".{os.getpid()}")
            torch.save((step + 1, layer.state_dict()), unfinished)
            unfinished.replace(checkpoint)  # a kill leaves the old one or the new one, never half
    return [round(weight, 8) for weight in layer.weight[0].tolist()]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    print("weights", train_from_checkpoint(Path(sys.argv[1])))
    dist.destroy_process_group()
