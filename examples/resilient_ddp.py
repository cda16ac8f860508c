"""DDP with AdamW, which resumes from its checkpoint and saves at the agreed step of a planned stop:

rdzv run --max-restarts 10 --warm --nproc-per-node 2 examples/resilient_ddp.py CHECKPOINT [STEPS [SECONDS_A_STEP]]
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import rdzv

STEPS_PER_CHECKPOINT, BATCH = 10, 32


def train(should_stop: Callable[[int], bool], checkpoint: Path, steps: int, step_seconds: float) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    model, optimizer = DistributedDataParallel(network), torch.optim.AdamW(network.parameters())
    saved = [torch.load(checkpoint) if rank == 0 and checkpoint.exists() else None]
    dist.broadcast_object_list(saved)
    first_step = 1
    if state := saved[0]:
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        first_step = state["step"] + 1

    for step in range(first_step, steps + 1):
        batch = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step))[rank::size]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch), batch.sin().sum(1, keepdim=True)).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        if step == first_step:
            print(f"rank {rank} (pid {os.getpid()}) has done step {step}", flush=True)
        time.sleep(step_seconds)  # stands for the work of a GPU

        is_stopping = should_stop(step)
        if rank == 0 and (is_stopping or step % STEPS_PER_CHECKPOINT == 0):
            state = {"step": step, "network": network.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, draft := checkpoint.with_suffix(f".{os.getpid()}"))
            draft.replace(checkpoint)  # A kill leaves the old one or the new one, and never half.
            print(f"saved step {step}", flush=True)
        if is_stopping:
            return
    weights = torch.nn.utils.parameters_to_vector(network.parameters()).tolist()
    print(f"the weights have the hash {hash(tuple(weights)) % 16**8:08x}", flush=True)


def arguments() -> tuple[Path, int, float]:
    checkpoint, steps, step_seconds = sys.argv[1:] + ["model.pt", "300", "0.1"][len(sys.argv) - 1 :]
    return Path(checkpoint), int(steps), float(step_seconds)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with rdzv.join() as group:
        train(group.should_stop, *arguments())
    dist.destroy_process_group()
