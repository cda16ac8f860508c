"""DDP with AdamW, which resumes from a snapshot, and else from a checkpoint that it writes every five minutes:

rdzv run --max-restarts 10 --warm --nproc-per-node 2 examples/resilient_ddp.py CHECKPOINT [STEPS [SECONDS_A_STEP]]
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rdzv
from rdzv.handoff.torch import Snapshots

CHECKPOINT_SECONDS, BATCH = 300, 32


def train(keep: Callable[..., Snapshots], should_stop: Callable[[int], bool]) -> None:
    path, steps, step_seconds = sys.argv[1:] + ["model.pt", "300", "0.1"][len(sys.argv) - 1 :]
    checkpoint, period = Path(path), time.time() // CHECKPOINT_SECONDS
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    model, optimizer = DistributedDataParallel(network), torch.optim.AdamW(network.parameters())
    snapshots = keep(network=network, optimizer=optimizer)
    last = snapshots.restore()
    if last is None:
        saved = [torch.load(checkpoint) if rank == 0 and checkpoint.exists() else None]
        dist.broadcast_object_list(saved)
        last = 0
        if state := saved[0]:
            network.load_state_dict(state["network"])
            optimizer.load_state_dict(state["optimizer"])
            last = state["step"]

    for step in range(last + 1, int(steps) + 1):
        batch = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step))[rank::size]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch.sin().sum(1, keepdim=True)).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        time.sleep(float(step_seconds))  # stands for the work of a GPU
        snapshots.save(step)
        if step == last + 1:
            print(f"rank {rank} (pid {os.getpid()}) has done step {step}", flush=True)
        if rank == 0 and step % 10 == 0:
            print(f"reached step {step}", flush=True)

        is_stopping = should_stop(step)  # If all hosts are leaving, so are the snapshots.
        if rank == 0 and (is_stopping or period < (period := time.time() // CHECKPOINT_SECONDS)):
            state = {"step": step, "network": network.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, draft := checkpoint.with_suffix(f".{os.getpid()}"))
            draft.replace(checkpoint)  # A kill leaves the old one or the new one, and never half.
            print(f"saved step {step}", flush=True)
        if is_stopping:
            return
    weights = torch.nn.utils.parameters_to_vector(network.parameters()).tolist()
    print(f"the weights have the hash {hash(tuple(weights)) % 16**8:08x}", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with rdzv.join() as group:
        train(partial(Snapshots, group), group.should_stop)
    dist.destroy_process_group()
